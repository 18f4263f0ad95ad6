"""The ASR model that recipes name in their YAML."""

from typing import Any

import torch
from speechbrain.lobes.models.transformer import TransformerASR as stock
from torch import Tensor

from robust_sb.core.lengths import fill_padding, frame_mask, is_capturing, to_lengths, to_num_frames
from robust_sb.swap.conversion import Robust, drop_in
from robust_sb.swap.layer import Layer
from robust_sb.swap.proxy import Proxy

# Early SpeechBrain 1.0 ends the mask with the longest row, which fails if no row fills the batch.
_MASK_SPANS_BATCH = (
    stock.make_transformer_src_tgt_masks(torch.zeros(1, 2, 1), None, torch.tensor([0.5]))[0].numel()
    == 2
)


@drop_in
class TransformerASR(Layer, stock.TransformerASR):
    """Stock's, with any encoder, from one frame up and finite on empty rows.

    If ``length_aware``, ``wav_len`` must be exact for ``src``: take it from the front end's
    ``forward_with_lengths``, because the waveform's lengths are often one frame off by then.

    Example
    -------
    >>> model = TransformerASR(10, 8, 16, 2, 1, 1, encoder_module="branchformer", causal=False)
    >>> model.encode(torch.rand(12, 13, 8), torch.ones(12)).shape
    torch.Size([12, 13, 16])
    """

    def forward(  # type: ignore[override]
        self,
        src: Tensor,
        tgt: Tensor | None = None,
        wav_len: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As stock."""
        model, src, wav_len = self._ready(src, wav_len)
        return stock.TransformerASR.forward(model, src, tgt, wav_len, *args, **kwargs)

    def encode(self, src: Tensor, wav_len: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """As stock."""
        if hasattr(self, "masked_false_or_true") and len(args) < 3:
            # The SummaryMixing fork's encode otherwise inverts the mask that its layers expect.
            kwargs.setdefault("masked_false_or_true", self.masked_false_or_true)
        return stock.TransformerASR.encode(*self._ready(src, wav_len), *args, **kwargs)

    def decode(self, tgt: Tensor, encoder_out: Tensor, enc_len: Tensor | None = None) -> Any:
        """As stock, also when no row fills the batch."""
        if enc_len is None:
            return super().decode(tgt, encoder_out)
        size = encoder_out.size(1)
        if self.length_aware:
            encoder_out = fill_padding(encoder_out, enc_len)
        enc_len = enc_len.clamp(min=1)
        prediction, attention = super().decode(tgt, encoder_out[:, : int(enc_len.max())], enc_len)
        return prediction, torch.nn.functional.pad(attention, (0, size - attention.size(-1)))

    def _ready(self, src: Tensor, wav_len: Tensor | None) -> tuple[Any, Tensor, Tensor | None]:
        """The model, input and lengths on which to run stock's method."""
        self._require_frames(src)
        num_frames = self._frames(src, wav_len, None)
        if num_frames is not None:
            src = fill_padding(src, num_frames)
        is_fork = hasattr(self, "masked_false_or_true")
        if wav_len is None or is_fork or (_MASK_SPANS_BATCH and not is_capturing()):
            return self, src, wav_len

        # Stock's mask may be too short, and would fix the batch size in an exported graph.
        mask = ~frame_mask(to_num_frames(wav_len, src.size(1), src.size(0)), src.size(1))

        def encoder(**inputs: Any) -> Any:
            return self.encoder(**{**inputs, "src_key_padding_mask": mask})

        def decoder(**inputs: Any) -> Any:
            return self.decoder(**{**inputs, "memory_key_padding_mask": mask})

        return Proxy(self, encoder=encoder, decoder=decoder), src, None


@drop_in
class EncoderWrapper(Robust, stock.EncoderWrapper):
    """Stock's wrapper, which converts the model that it is given and keeps its settings."""

    def __init__(self, transformer: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        if getattr(transformer, "length_aware", False):
            kwargs.setdefault("length_aware", True)
        super().__init__(transformer, *args, **kwargs)

    def forward(
        self,
        x: Tensor,
        wav_lens: Tensor | None = None,
        *args: Any,
        num_frames: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """As stock."""
        if num_frames is not None:
            wav_lens = to_lengths(num_frames, x.size(1))
        return super().forward(x, wav_lens, *args, **kwargs)
