"""What attention encoders and their layers share: one ``forward``, with frames or a mask."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from speechbrain.nnet import attention
from torch import Tensor

from robust_sb.compat import fork
from robust_sb.compat.torch_internals import count_weights
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import frame_mask, on_host
from robust_sb.fast.attention import LONG
from robust_sb.fast.deferred import Deferred, corner_of
from robust_sb.fast.packing import Group, Packing
from robust_sb.ragged.joining import one_batch
from robust_sb.swap.layer import Composite
from robust_sb.swap.packed import can_skip_padding, repays_packing
from robust_sb.swap.registry import REGISTRY
from robust_sb.swap.statistics import holds_batch_statistics

MIXERS = ("mha_layer", "self_att")
# What a layer spends on one more group of rows, on a frame besides its weights, and on attention
# from one frame to another. They are in multiply-adds, and are estimates from profiles on a CPU.
GROUP_COST, FRAME_COST, PAIR_COST = 60_000_000, 150_000, 4000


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
        need_weights: bool = True,
        **kwargs: Any,
    ) -> Any:
        """As stock. With ``num_frames``, the mask and relative positions may be left out.

        Without ``need_weights``, None may stand in for the attention weights.
        """
        x, mask = kwargs.pop("x", src), src_key_padding_mask  # Two of stock's layers call it x.
        self._require_frames(x)
        if num_frames is None and mask is not None and self.length_aware:
            num_frames = self._frames_in(on_host(mask), x)
        frames = self._frames(x, None, num_frames)
        if frames is None:
            return self._stock.forward(self, x, src_mask, mask, pos_embs, *args, **kwargs)
        if pos_embs is None and isinstance(self._mixer(), attention.RelPosMHAXL):
            pos_embs = attention.RelPosEncXL(x.size(2)).to(x.device)(x)
        is_plain = all(value is None for value in (*args, *kwargs.values()))  # No dynamic chunks.
        if is_plain and self._can_pack(x, frames, src_mask, mask, pos_embs):
            return self._run_packed(x, frames, src_mask, pos_embs, need_weights)
        if mask is None and not frames.are_all(x.size(1)):
            mask = frames.padding_mask(x) if fork.true_is_padding(self._mixer()) else frames.mask(x)
        y, *rest = self._run(x, frames, src_mask, mask, pos_embs, *args, **kwargs)
        return y if frames.is_clean else frames.fill(y), *rest  # As it is after packing.

    def _run(self, x: Tensor, frames: Frames, *args: Any, **kwargs: Any) -> Any:
        return super()._run(*frames.clean(x), *args, **kwargs)

    def _can_pack(self, x: Tensor, frames: Frames, src_mask: Any, mask: Any, pos_embs: Any) -> bool:
        """Whether the layers are ours, and the masks are rows' ends and one shared pattern."""
        if not (can_skip_padding(self, x, frames) and repays_packing(x, frames)):
            return False
        if holds_batch_statistics(self) or (src_mask is not None and src_mask.dim() != 2):
            return False
        for layer in self._layers():
            is_ours = isinstance(layer, EncoderLayer) and REGISTRY.get(layer._stock) is type(layer)
            if not (is_ours and layer._takes_frames() and fork.is_stock(layer, layer._mixer())):
                return False
        is_relative = isinstance(self._mixer(), attention.RelPosMHAXL)
        if pos_embs is not None and not (is_relative and pos_embs.size(1) == 2 * x.size(1) - 1):
            return False
        if mask is None or mask is frames.padding_mask(x):
            return True
        return mask.dtype == torch.bool and on_host(mask).equal(
            ~frame_mask(frames.counts, x.size(1))
        )

    def _run_packed(
        self, x: Tensor, frames: Frames, src_mask: Any, pos_embs: Any, with_weights: bool
    ) -> Any:
        """Pack once, run stock's ``forward`` on that, and unpack what it returns."""
        work = count_weights(self._layers()[0]) + FRAME_COST + PAIR_COST * x.size(1)
        packing = Packing.of(frames, x, GROUP_COST // work)
        run = self._on_packed(packing, with_weights)
        y, attended, *hidden = run(packing.pack(x), src_mask, None, pos_embs)
        states = [[x, *map(packing.unpack, states[1:])] for states in hidden]
        return packing.unpack(y), attended, *states

    def _layers(self) -> list[Any]:
        raise NotImplementedError

    def _on_packed(self, packing: Packing, with_weights: bool) -> Any:
        raise NotImplementedError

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
    def _children_with_frames(cls, module: object) -> Iterator[tuple[str, Any, int]]:
        return iter([fed for fed in super()._children_with_frames(module) if fed[0] not in MIXERS])

    def _mixer(self) -> Any:
        return getattr(self, MIXERS[0] if hasattr(self, MIXERS[0]) else MIXERS[1], None)

    def _layers(self) -> list[Any]:
        return [self]

    def _on_packed(self, packing: Packing, with_weights: bool) -> Any:
        mixers = dict.fromkeys(MIXERS, _packed_attention(self._mixer(), packing, with_weights))
        return partial(self._stock.forward, self._with_packing(packing, **mixers))


class Encoder(EncoderPart):
    """A stack of ``layers``."""

    def _layers(self) -> list[Any]:
        return list(self.layers) or [None]  # type: ignore[attr-defined]

    def _on_packed(self, packing: Packing, with_weights: bool) -> Any:
        layers = [layer._on_packed(packing, with_weights) for layer in self._layers()]
        return partial(self._stock.forward, self._with_packing(packing, layers=layers))

    def _mixer(self) -> Any:
        layers = self.layers  # type: ignore[attr-defined]
        return layers[0]._mixer() if len(layers) and hasattr(layers[0], "_mixer") else None


def _packed_attention(mixer: Any, packing: Packing, with_weights: bool) -> Any:
    """Stands in for ``mixer``, which an encoder layer calls with one tensor three times."""

    def attend(x: Tensor, *_: Any, attn_mask: Any = None, pos_embs: Any = None, **__: Any) -> Any:
        if hasattr(mixer, "_attend_packed"):
            y, weights = mixer._attend_packed(x, packing, attn_mask, pos_embs, with_weights)
        else:
            pairs = zip(packing.split(x), packing.groups, strict=True)
            results = [_attend(mixer, *pair, attn_mask, with_weights) for pair in pairs]
            y, weights = packing.join([y for y, _ in results]), [w for _, w in results]
        return y, _padded(weights, packing) if with_weights else None

    return attend


def _attend(mixer: Any, x: Tensor, group: Group, mask: Tensor | None, with_weights: bool) -> Any:
    output = mixer(
        *(x, x, x),
        attn_mask=None if mask is None else corner_of(mask, group.size),
        key_padding_mask=None if group.frames.are_all(group.size) else group.frames.padding_mask(x),
        return_attn_weights=with_weights,
    )
    return output if isinstance(output, tuple) else (output, None)


def _padded(weights: list[Any], packing: Packing) -> Tensor | None:
    """The groups' weights in the shape that stock gives them."""
    if weights[0] is None:
        return None
    shape = (len(packing.frames), *weights[0].shape[1:-2], packing.size, packing.size)
    if weights[0].shape == shape:
        return weights[0]
    join = partial(one_batch, weights, 0, shape, [group.rows for group in packing.groups])
    if packing.size > LONG and not weights[0].requires_grad:
        return Deferred.of(shape, weights[0], lambda rows: join()[..., rows, :])
    return join()
