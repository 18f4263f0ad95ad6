"""What attention encoders and their layers share: one ``forward``, with frames or a mask."""

from collections.abc import Iterator
from typing import Any

from speechbrain.nnet import attention
from torch import Tensor

from robust_sb.compat import fork
from robust_sb.core.frames import Counts, Frames
from robust_sb.swap.layer import Composite

MIXERS = ("mha_layer", "self_att")


class EncoderPart(Composite):
    """An encoder or one of its layers. A padding mask stands in for lengths."""

    def forward(  # type: ignore[override]
        self,
        src: Any = None,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        pos_embs: Tensor | None = None,
        *args: Any,
        num_frames: Counts | None = None,
        **kwargs: Any,
    ) -> Any:
        """As stock. With ``num_frames``, the mask and relative positions may be left out."""
        x, mask = kwargs.pop("x", src), src_key_padding_mask  # Two of stock's layers call it x.
        self._require_frames(x)
        if num_frames is None and mask is not None and self.length_aware:
            num_frames = self._frames_in(mask, x)
        frames = self._frames(x, None, num_frames)
        if frames is None:
            return self._stock.forward(self, x, src_mask, mask, pos_embs, *args, **kwargs)
        if mask is None and not frames.are_all(x.size(1)):
            mask = frames.padding_mask(x) if fork.true_is_padding(self._mixer()) else frames.mask(x)
        if pos_embs is None and isinstance(self._mixer(), attention.RelPosMHAXL):
            pos_embs = attention.RelPosEncXL(x.size(2)).to(x.device)(x)
        return self._run(x, frames, src_mask, mask, pos_embs, *args, **kwargs)

    def _frames_in(self, mask: Tensor, x: Tensor) -> Frames:
        if mask.shape != x.shape[:2]:
            raise ValueError(
                f"{self._path} got a padding mask of shape {list(mask.shape)} for input of shape "
                f"{list(x.shape)}. The mask must be [batch, time]."
            )
        return Frames.from_mask(fork.valid_frames(mask, fork.true_is_padding(self._mixer())))

    def _mixer(self) -> Any:
        raise NotImplementedError


class EncoderLayer(EncoderPart):
    """One layer. Its attention gets the mask, and its other children the frames."""

    @classmethod
    def _fed(cls, module: Any) -> Iterator[tuple[str, Any, int]]:
        return iter([fed for fed in super()._fed(module) if fed[0] not in MIXERS])

    def _mixer(self) -> Any:
        return getattr(self, MIXERS[0] if hasattr(self, MIXERS[0]) else MIXERS[1], None)

    def _run(self, x: Tensor, frames: Frames, *args: Any, **kwargs: Any) -> Any:
        return super()._run(frames.fill(x), frames, *args, **kwargs)


class Encoder(EncoderPart):
    """A stack of ``layers``."""

    def _mixer(self) -> Any:
        layers = self.layers  # type: ignore[attr-defined]
        return layers[0]._mixer() if len(layers) and hasattr(layers[0], "_mixer") else None
