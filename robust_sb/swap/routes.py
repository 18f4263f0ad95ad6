"""How a module will run under ``length_aware``. What is not known to be safe runs row by row."""

from collections.abc import Iterator
from functools import cache
from typing import Any

# Classes, since SpeechBrain's lazy modules read their caller's source at every lookup.
from speechbrain.nnet.activations import Softmax, Swish
from speechbrain.nnet.attention import PositionalwiseFeedForward
from speechbrain.nnet.complex_networks.c_normalization import CBatchNorm
from speechbrain.nnet.containers import ModuleList, Sequential
from speechbrain.nnet.dropout import Dropout2d
from speechbrain.nnet.embedding import Embedding
from speechbrain.nnet.linear import Linear
from speechbrain.nnet.normalization import BatchNorm1d, BatchNorm2d, LayerNorm
from speechbrain.nnet.quaternion_networks.q_normalization import QBatchNorm
from speechbrain.nnet.transducer.transducer_joint import Transducer_joint
from speechbrain.processing.features import DCT, InputNormalization
from torch import nn

from robust_sb.compat.torch_internals import (
    BatchNorm,
    children,
    constant_under_compile,
    parts_of,
    wrapped_by,
)
from robust_sb.swap.signatures import forward_parameters, lengths_argument

FRAME_WISE = "frame-wise"  # Batched, as it is.
OURS = "ours"  # Batched, with the ``Frames``.
DECLARED = "declared"  # Batched: it takes lengths, or tells its ``output_frames``.
CHAIN = "chain"  # A plain ``Sequential``: each link goes its own route.
WRAPPER = "wrapper"  # DDP and the like: the frames pass through it.
AUGMENTER = "augmenter"  # Batched, since its draws are meant to span the batch.
LOSS = "loss"  # Batched, since its result does.
NORM = "norm"  # A batch norm that takes statistics: batched, on the rows' own frames.
STATISTICS = "statistics"  # Batched and not exact: an unknown module holds batch statistics.
ROWS = "rows"

_POINTWISE = """Identity ReLU ReLU6 LeakyReLU PReLU RReLU ELU CELU SELU GELU SiLU Mish Sigmoid Tanh
    Softplus Softsign Hardtanh Hardswish Hardsigmoid Hardshrink Softshrink Tanhshrink LogSigmoid
    Threshold Dropout Dropout1d Dropout2d AlphaDropout Embedding"""
_RULES = {
    "pointwise": (
        *(getattr(nn, name) for name in _POINTWISE.split()),
        Swish,
        Dropout2d,
        Embedding,
    ),
    "last axis": (nn.Linear, DCT),
    "last axes": (nn.LayerNorm, nn.RMSNorm),
    "one axis": (nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.GLU),
    "softmax": (Softmax,),
    "kernel": (nn.Conv1d,),
    NORM: (BatchNorm, nn.SyncBatchNorm, BatchNorm1d, BatchNorm2d),
    "its children": (Linear, LayerNorm, PositionalwiseFeedForward, Transducer_joint),
    CHAIN: (nn.Sequential, Sequential, ModuleList),
}
_STATISTICAL = (BatchNorm, CBatchNorm, QBatchNorm, InputNormalization)
# By the module that defines ``forward``. Early releases of SpeechBrain lack some of these.
_PACKAGES = {
    "speechbrain.augment": AUGMENTER,
    "speechbrain.nnet.loss": LOSS,
    "torch.nn.modules.loss": LOSS,
    "speechbrain.nnet.adapters": "its children",
}
# That a class of these takes lengths proves nothing: SpeechBrain's ResNet ignores them.
_LIBRARIES = ("speechbrain.", "torch.", "torchaudio.", "transformers.")


def route(module: Any, dim: int = 1, ndim: int = 3) -> str:
    """The route for input with ``ndim`` axes, of which ``dim`` is time."""
    rule = rule_of(type(module)) if isinstance(module, nn.Module) else ROWS
    if rule == OURS:
        if module._takes_frames() and module._time_dim == dim:
            return OURS
    elif rule in (DECLARED, AUGMENTER, LOSS):
        return rule
    elif _is_frame_wise(module, rule, dim, ndim):
        return FRAME_WISE
    elif rule == CHAIN:
        return CHAIN
    elif rule == NORM and holds_batch_statistics(module):
        return STATISTICS if dim == (1 if has_channels_first(module) else ndim - 1) else NORM
    elif wrapped_by(module) is not None:
        return WRAPPER
    elif rule != "unaided" and _declares(module):
        return DECLARED
    return STATISTICS if holds_batch_statistics(module) else ROWS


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


def holds_batch_statistics(module: Any) -> bool:
    """Whether ``module`` would now take statistics across rows, or let them into its own."""
    for part in (module, *parts_of(module)) if isinstance(module, nn.Module) else ():
        if isinstance(part, _STATISTICAL) and _takes_statistics(part):
            return True
    return False


def _takes_statistics(norm: Any) -> bool:
    if isinstance(norm, InputNormalization):
        return norm.norm_type == "batch" or (norm.training and norm.norm_type != "sentence")
    return norm.training or (isinstance(norm, BatchNorm) and norm.running_mean is None)


@constant_under_compile
def rule_of(kind: type) -> str:
    """What a class's ``forward`` is known to do. A subclass that keeps it keeps the rule."""
    forward = getattr(kind, "forward", None)  # Scripted modules share a class that has none.
    return ROWS if forward is None else _rule_of(kind, forward)


@cache
def _rule_of(kind: type, forward: Any) -> str:
    home, names = getattr(forward, "__module__", None) or "", forward_parameters(kind)
    is_ours, takes_lengths = home.startswith("robust_sb."), lengths_argument(names) is not None
    if is_ours and "num_frames" in names and not issubclass(kind, _RULES[NORM]):
        return OURS
    for rule, classes in _RULES.items():
        if any(issubclass(kind, c) and (is_ours or forward is c.forward) for c in classes):
            return "unaided" if is_ours and rule == CHAIN else rule
    for package, rule in _PACKAGES.items():
        if home.replace("robust_sb.", "speechbrain.").startswith(package):
            return rule
    if takes_lengths and not home.startswith(_LIBRARIES):
        return DECLARED
    return "unaided" if is_ours else ROWS


def _declares(module: Any) -> bool:
    if hasattr(module, "_site"):  # A user's subclass of ours inherits what it may not live up to.
        return module.length_aware and "num_frames" in forward_parameters(type(module))
    return hasattr(module, "output_frames") or getattr(module, "length_aware", False)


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
