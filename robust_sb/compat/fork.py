"""The SummaryMixing fork, which overwrites SpeechBrain's encoders and may invert their mask."""

from typing import Any

from speechbrain.nnet import attention, hypermixing
from torch import Tensor

# The attribute, and the argument of ``encode``, that tells the fork whether True is padding.
SWITCH = "masked_false_or_true"

_STOCK_ATTENTION = (
    attention.MultiheadAttention,
    attention.RelPosMHAXL,
    getattr(attention, "RoPEMHA", attention.RelPosMHAXL),
    hypermixing.HyperMixing,
)


def true_is_padding(mixer: Any) -> bool:
    """Whether ``mixer`` is known to read True as padding. The fork's own may read it as valid."""
    return mixer is None or isinstance(mixer, _STOCK_ATTENTION)


def is_stock(layer: Any, mixer: Any) -> bool:
    """Whether an encoder layer and its attention are SpeechBrain's own, or our classes for them."""
    is_known = getattr(mixer, "_stock", type(mixer)) in _STOCK_ATTENTION
    is_known = is_known and type(mixer).__module__.startswith(("speechbrain.", "robust_sb."))
    return is_known and not any(hasattr(part, SWITCH) for part in (layer, *layer.children()))


def valid_frames(mask: Tensor, is_padding: bool) -> Tensor:
    """True on the valid frames of a ``[batch, time]`` mask. In doubt, frame 0 is one of them."""
    return mask == 0 if is_padding else mask == mask[:, :1]
