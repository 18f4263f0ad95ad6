"""The ASR model that recipes name in their YAML."""

from typing import Any

import torch
from speechbrain.lobes.models.transformer import TransformerASR as stock
from torch import Tensor

from robust_sb.compat import fork
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import as_tensor, is_capturing
from robust_sb.fast.attention import is_long
from robust_sb.fast.deferred import Deferred
from robust_sb.ragged.tensor import holds_ragged, layout_of, plain
from robust_sb.swap.encoder import EncoderPart
from robust_sb.swap.entry import enter
from robust_sb.swap.layer import Composite
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in

# Early SpeechBrain 1.0 ends the mask with the longest row, which fails if no row fills the batch.
_MASK_SPANS_BATCH = (
    stock.make_transformer_src_tgt_masks(torch.zeros(1, 2, 1), None, torch.tensor([0.5]))[0].numel()
    == 2
)


@drop_in
class TransformerASR(Composite, stock.TransformerASR):
    """SpeechBrain's TransformerASR, with any encoder, from one frame up and finite on empty rows.

    If ``length_aware``, ``wav_len`` must be exact for ``src``: carry the lengths on ``src``, or
    take them from the front end's ``forward_with_lengths``. The waveform's are often a frame off.

    Example
    -------
    >>> model = TransformerASR(10, 8, 16, 2, 1, 1, encoder_module="branchformer", causal=False)
    >>> model.encode(torch.rand(12, 13, 8), torch.ones(12)).shape
    torch.Size([12, 13, 16])
    """

    _bound = ("custom_src_module", "encoder")

    def forward(  # type: ignore[override]
        self,
        src: Tensor,
        tgt: Tensor | None = None,
        wav_len: Tensor | None = None,
        *args: Any,
        num_frames: Counts | None = None,
        **kwargs: Any,
    ) -> Any:
        model, src, wav_len = self._ready(src, wav_len, num_frames, need_weights=tgt is None)
        model = self._with_deferred_mask(model, src, None)
        return self._stock.forward(model, src, tgt, wav_len, *args, **kwargs)

    def encode(
        self,
        src: Tensor,
        wav_len: Tensor | None = None,
        *args: Any,
        num_frames: Counts | None = None,
        **kwargs: Any,
    ) -> Any:
        if holds_ragged(src):
            return enter(self, self._site, (src, wav_len, *args), kwargs, self.encode)
        if hasattr(self, fork.SWITCH) and len(args) < 3:
            # The fork's encode otherwise inverts the mask that its layers expect.
            kwargs.setdefault(fork.SWITCH, getattr(self, fork.SWITCH))
        model, src, wav_len = self._ready(src, wav_len, num_frames)
        if len(args) < 2:
            chunks = kwargs.get("dynchunktrain_config")
            model, before = self._with_deferred_mask(model, src, chunks), model
            kwargs |= {} if model is before or chunks is None else {"dynchunktrain_config": None}
        return self._stock.encode(model, src, wav_len, *args, **kwargs)

    def decode(self, tgt: Tensor, encoder_out: Tensor, enc_len: Tensor | None = None) -> Any:
        """As stock, also when no row fills the batch."""
        layout, tgt, encoder_out = layout_of(encoder_out), plain(tgt), plain(encoder_out)
        is_exact = self.length_aware or (self._is_unset and layout is not None)
        if enc_len is None and is_exact and layout and (own := layout.frames(encoder_out)):
            enc_len = own.counts
        enc_len = plain(as_tensor(enc_len, encoder_out))
        if enc_len is None:
            return super().decode(tgt, encoder_out)
        size = encoder_out.size(1)
        if is_exact:
            encoder_out = Frames(enc_len).fill(encoder_out)
        enc_len = enc_len.clamp(min=1)
        prediction, attention = super().decode(tgt, encoder_out[:, : int(enc_len.max())], enc_len)
        return prediction, torch.nn.functional.pad(attention, (0, size - attention.size(-1)))

    def _follow(self, frames: Frames, x: Tensor, **kwargs: Any) -> tuple[Any, Frames]:
        return self.encode(x, frames.relative(x), num_frames=frames, **kwargs), frames

    def _with_deferred_mask(self, model: Any, src: Tensor, chunks: Any) -> Any:
        """``model``, or on long input one that never holds the whole causal or chunked mask."""
        if bool(self.causal) == (chunks is not None) or hasattr(self, fork.SWITCH):
            return model
        if not is_long(self, src):
            return model
        place = torch.arange(src.size(1), device=src.device)

        def hidden(rows: slice) -> Tensor:
            if chunks is None:
                return torch.where(place > place[rows, None], float("-inf"), 0.0)
            ahead = place // chunks.chunk_size - place[rows, None] // chunks.chunk_size
            if chunks.is_infinite_left_context():
                return ahead > 0
            return (ahead > 0) | (ahead < -chunks.left_context_size)

        given = {"src_mask": Deferred.of((len(place),) * 2, hidden(slice(0)), hidden)}
        given |= {} if chunks is None else {"dynchunktrain_config": chunks}
        return Proxy(model, causal=False, encoder=lambda **inputs: model.encoder(**inputs | given))

    def _ready(
        self, src: Tensor, wav_len: Any, num_frames: Any, need_weights: bool = False
    ) -> tuple[Any, Tensor, Any]:
        """The model, input and lengths on which to run stock's method."""
        self._require_frames(src)
        frames, model = self._frames(src, wav_len, num_frames), self
        is_fork = hasattr(self, fork.SWITCH)
        if frames is not None:
            src, model = frames.fill(src), self._with_frames(frames)
            if is_fork:
                return model, src, frames.relative(src)
        elif wav_len is None or is_fork or (_MASK_SPANS_BATCH and not is_capturing()):
            return self, src, as_tensor(wav_len, src)

        # Stock would make the mask anew. It may be too short, and fixes an export's batch size.
        mask = (frames or Frames.of(src, wav_len)).padding_mask(src)

        def encoder(**inputs: Any) -> Any:
            if getattr(type(self.encoder), "forward", None) is EncoderPart.forward:
                inputs["need_weights"] = need_weights
            return model.encoder(**{**inputs, "src_key_padding_mask": mask})

        def decoder(**inputs: Any) -> Any:
            return self.decoder(**{**inputs, "memory_key_padding_mask": mask})

        source = model.custom_src_module
        return Proxy(self, encoder=encoder, decoder=decoder, custom_src_module=source), src, None


@drop_in
class EncoderWrapper(Composite, stock.EncoderWrapper):
    """SpeechBrain's wrapper, which converts the model that it is given and keeps its settings."""

    def __init__(self, transformer: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        if getattr(transformer, "length_aware", False):
            kwargs.setdefault("length_aware", True)
        super().__init__(transformer, *args, **kwargs)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        wav_lens: Tensor | None = None,
        *args: Any,
        num_frames: Counts | None = None,
        **kwargs: Any,
    ) -> Any:
        if num_frames is not None:
            frames = self._frames_of(x, None, num_frames)
            wav_lens = frames.relative(x)
            if getattr(type(self.transformer), "encode", None) is TransformerASR.encode:
                kwargs["num_frames"] = frames
        return self._stock_forward(x, wav_lens, *args, **kwargs)
