"""How a class of ours calls each child. What it does not know gets a ragged tensor."""

from collections.abc import Iterator
from functools import cache
from typing import Any

# Classes, since SpeechBrain's lazy modules read their caller's source at every lookup.
from speechbrain.nnet.activations import Softmax, Swish
from speechbrain.nnet.attention import PositionalwiseFeedForward
from speechbrain.nnet.containers import ModuleList, Sequential
from speechbrain.nnet.dropout import Dropout2d
from speechbrain.nnet.embedding import Embedding
from speechbrain.nnet.linear import Linear
from speechbrain.nnet.normalization import BatchNorm1d, BatchNorm2d, LayerNorm
from speechbrain.nnet.transducer.transducer_joint import Transducer_joint
from speechbrain.processing.features import DCT
from torch import Tensor, nn

from robust_sb.compat.torch_internals import BatchNorm, children, constant_under_compile, wrapped_by
from robust_sb.ragged.layout import Layout
from robust_sb.swap.given import forward_parameters, unwrap
from robust_sb.swap.statistics import holds_batch_statistics

FRAME_WISE = "frame-wise"  # As it is.
OURS = "ours"  # With the ``Frames``.
CHAIN = "chain"  # A plain ``Sequential``: each link goes its own route.
NORM = "norm"  # A batch norm that takes statistics: on the rows' own frames.
AUGMENTER = "augmenter"  # As on stock, since its draws are meant to span the batch.
FOREIGN = "foreign"  # With a ragged tensor, down the ladder.

_POINTWISE = """Identity ReLU ReLU6 LeakyReLU PReLU RReLU ELU CELU SELU GELU SiLU Mish Sigmoid Tanh
    Softplus Softsign Hardtanh Hardswish Hardsigmoid Hardshrink Softshrink Tanhshrink LogSigmoid
    Threshold Dropout Dropout1d Dropout2d AlphaDropout Embedding"""
_RULES: dict[str, Any] = {
    "pointwise": (*map(vars(nn).get, _POINTWISE.split()), Swish, Dropout2d, Embedding),
    "last axis": (nn.Linear, DCT),
    "last axes": (nn.LayerNorm, nn.RMSNorm),
    "one axis": (nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.GLU),
    "softmax": (Softmax,),
    "kernel": (nn.Conv1d,),
    NORM: (BatchNorm, nn.SyncBatchNorm, BatchNorm1d, BatchNorm2d),
    "its children": (Linear, LayerNorm, PositionalwiseFeedForward, Transducer_joint),
    CHAIN: (nn.Sequential, Sequential, ModuleList),
}
# By the module that defines ``forward``. Early releases of SpeechBrain lack the adapters.
_PACKAGES = {"speechbrain.augment": AUGMENTER, "speechbrain.nnet.adapters": "its children"}


def route(module: Any, dim: int = 1, ndim: int = 3) -> str:
    """The route for input with ``ndim`` axes, of which ``dim`` is time."""
    rule = rule_of(type(module)) if isinstance(module, nn.Module) else FOREIGN
    if rule == OURS:
        return OURS if module._takes_frames() and module._time_dim == dim else FOREIGN
    if rule == AUGMENTER:
        return rule
    if _is_frame_wise(module, rule, dim, ndim):
        return FRAME_WISE
    if rule == NORM and holds_batch_statistics(module):
        return FOREIGN if dim == (1 if has_channels_first(module) else ndim - 1) else NORM
    return CHAIN if rule == CHAIN else FOREIGN


def is_frame_wise(module: object, x: Tensor, layout: Layout) -> bool:
    """Whether ``module`` is known to treat each frame of a ragged tensor by itself."""
    frames = layout.frames(x)
    return frames is not None and route(module, frames.dim, x.dim()) == FRAME_WISE


def takes_frames(module: Any, method: Any = None) -> bool:
    """Whether a class of ours now takes ``Frames`` in its ``forward``, or in ``method``."""
    is_ours = method is not None or rule_of(type(module)) in (OURS, NORM)
    return is_ours and module._takes_frames()


def uses_lengths(module: object) -> bool:
    """Whether ``module`` is of a class of ours, and has not been told to ignore lengths."""
    return getattr(module, "length_aware", False) or getattr(module, "_is_unset", False)


def is_all_ours(module: Any, dim: int) -> bool:
    """Whether ``module`` is exact in a graph, where nothing can get a ragged tensor."""
    found = route(module, dim)
    if found == OURS:
        parts = [
            (part, own) for _, part, own in module._children_with_frames(module) if part is not None
        ]
    elif found == CHAIN or isinstance(module, nn.ModuleList):
        parts = [(part, dim) for part in module.children()]
    else:
        return found in (FRAME_WISE, NORM)
    return all(is_all_ours(*part) for part in parts)


def output_frames(layer: Any, num_frames: Tensor) -> Tensor:
    """The counts by the layer's ``output_frames``. A layer without that keeps the counts."""
    layer = unwrap(layer)
    if hasattr(layer, "output_frames"):
        return layer.output_frames(num_frames)
    if isinstance(layer, nn.Module) and rule_of(type(layer)) == CHAIN:
        for _, link in links(layer):
            num_frames = output_frames(link, num_frames)
    return num_frames


def links(chain: Any) -> Iterator[tuple[str, Any]]:
    """The names and layers of a module whose rule is ``CHAIN``."""
    if isinstance(chain, ModuleList):
        return iter([(f"layers.{name}", layer) for name, layer in children(chain.layers).items()])
    return iter(children(chain).items())


def has_channels_first(norm: Any) -> bool:
    """Whether a batch norm's channels are on axis 1, as in torch, rather than last."""
    if isinstance(norm, BatchNorm):
        return True
    return getattr(norm, "skip_transpose", False) and not norm.combine_batch_time


@constant_under_compile
def rule_of(kind: type) -> str:
    """What a class's ``forward`` is known to do. A subclass that keeps it keeps the rule."""
    forward = getattr(kind, "forward", None)  # Scripted modules share a class that has none.
    return FOREIGN if forward is None else _rule_of(kind, forward)


@cache
def _rule_of(kind: type, forward: Any) -> str:
    home = getattr(forward, "__module__", None) or ""
    is_ours = home.startswith("robust_sb.")
    if is_ours and "num_frames" in forward_parameters(kind) and not issubclass(kind, _RULES[NORM]):
        return OURS
    for rule, classes in _RULES.items():
        if any(issubclass(kind, c) and (is_ours or forward is c.forward) for c in classes):
            return FOREIGN if is_ours and rule == CHAIN else rule
    home = home.replace("robust_sb.", "speechbrain.")
    return next((rule for package, rule in _PACKAGES.items() if home.startswith(package)), FOREIGN)


def _is_frame_wise(module: Any, rule: str, dim: int, ndim: int) -> bool:
    if rule == "pointwise":
        return True
    if rule == "last axis":
        return dim < ndim - 1
    if rule == "last axes":
        return dim < ndim - len(module.normalized_shape)
    if rule == "one axis":
        return module.dim is not None and module.dim % ndim not in (0, dim)
    if rule == "softmax":  # It folds axes 0 and 1 into one first.
        folded = ndim > 2 and getattr(module, "reshape", True)
        axis = getattr(module, "dim", -1)
        return (axis % (ndim - 1) + 1 if folded else axis % ndim) > dim
    if rule == "kernel":
        return dim == 2 and module.kernel_size == module.stride == (1,) and module.padding == (0,)
    if rule == NORM and isinstance(module, BatchNorm):
        return not holds_batch_statistics(module)
    if rule not in ("its children", NORM, CHAIN) and wrapped_by(module) is None:
        return False
    for part in module.layers if isinstance(module, ModuleList) else module.children():
        if not _is_frame_wise(part, rule_of(type(part)), dim, ndim):
            return False
    return True
