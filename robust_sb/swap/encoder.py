"""What the encoder layers share: reading frame counts from the padding mask."""

from speechbrain.nnet import attention, hypermixing
from torch import Tensor

from robust_sb.core.lengths import fill_padding, mask_to_num_frames
from robust_sb.swap.layer import Layer

# These read True as padding. Under the SummaryMixing fork's own attention it may mean valid.
STOCK_ATTENTION = (
    attention.MultiheadAttention,
    attention.RelPosMHAXL,
    getattr(attention, "RoPEMHA", attention.RelPosMHAXL),
    hypermixing.HyperMixing,
)


class EncoderLayer(Layer):
    """A layer that gets ``src_key_padding_mask``, whose padding must be at the end of each row."""

    def _configure(self, fallback: str, length_aware: bool) -> None:
        super()._configure(fallback, length_aware)
        mixer = getattr(self, "mha_layer", getattr(self, "self_att", None))
        self._true_is_padding = isinstance(mixer, STOCK_ATTENTION)

    def _clear_padding(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """If length-aware, zero the padding and return the counts with it."""
        self._require_frames(x)
        if mask is None or not self.length_aware:
            return x, None
        if mask.shape != x.shape[:2]:
            raise ValueError(
                f"{self._path} got a padding mask of shape {list(mask.shape)} for input of shape "
                f"{list(x.shape)}. The mask must be [batch, time]."
            )
        num_frames = mask_to_num_frames(mask, self._true_is_padding)
        return fill_padding(x, num_frames), num_frames
