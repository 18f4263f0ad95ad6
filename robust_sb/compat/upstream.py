"""What we rely on inside SpeechBrain, so that a change there fails loudly instead of silently."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import speechbrain
import torch

SUPPORTED = "SpeechBrain 1.0.0 to 1.1.x with torch 2.6 to 2.14"

# By stock class: the children and private methods that its robust class replaces or calls.
RELIED_ON = {
    "Conv1d": "conv _manage_padding padding_mode skip_transpose unsqueeze",
    "Conv2d": "conv _manage_padding padding_mode skip_transpose unsqueeze swap max_norm",
    "ConvolutionalSpatialGatingUnit": "norm conv activation dropout",
    "ConvBlock": "convs reduce_conv",
    "ConvolutionBranch": "csgu",
    "BranchformerEncoderLayer": "convolution_branch",
    "ConvolutionModule": "bottleneck conv",
    "TransformerEncoderLayer": "pos_ffn",
    "TransformerASR": "encoder decoder",
    "Fbank": "compute_STFT compute_fbanks compute_deltas context_window",
    "MFCC": "compute_STFT compute_fbanks compute_deltas context_window",
    "InputNormalization": "_compute_current_stats",
    "RelPosMHAXL": "rel_shift",
    "StatisticsPooling": "_get_gauss_noise eps",
    "Pooling1d": "pool_layer pool_axis",
    "Pooling2d": "pool_layer pool_axis",
    "LiGRU": "rnn",
    "SLiGRU": "rnn",
    "LiGRU_Layer": "norm bidirectional",
    "SLiGRU_Layer": "norm bidirectional",
    "ECAPA_TDNN": "blocks mfa asp",
    "SERes2NetBlock": "shortcut tdnn1 res2net_block se_block",
    "SEBlock": "conv1 relu conv2 sigmoid",
    "AttentiveStatisticsPooling": "global_context tdnn tanh conv eps",
    "Xvector": "blocks",
    "SEmodule": "conv avg_pool",
    "ContextNetBlock": "Convs SE reduced_cov",
}


def explain(change: str) -> str:
    """A message for an upstream ``change`` that names the supported and installed versions."""
    return (
        f"{change}. robust_sb supports {SUPPORTED}, and this is SpeechBrain "
        f"{speechbrain.__version__} with torch {torch.__version__}. Install a supported version, "
        "or upgrade robust_sb."
    )


@contextmanager
def explaining_imports() -> Iterator[None]:
    """Name the versions if a module or class that we build on is gone."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(explain(f"Something that we build on is missing ({error})")) from error


@cache
def check_class(stock: type, robust: type) -> None:
    """Raise ``RuntimeError`` if ``stock`` is no longer what ``robust`` was written against."""
    name = stock.__name__
    known = set(dir(stock))
    for _, method in inspect.getmembers(stock, inspect.isfunction):
        known.update(inspect.unwrap(method).__code__.co_names)
    missing = [part for part in RELIED_ON.get(name, "").split() if part not in known]
    if missing:
        raise RuntimeError(explain(f"SpeechBrain's {name} no longer has {', '.join(missing)}"))

    if issubclass(stock, torch.nn.Module) and stock.forward is not torch.nn.Module.forward:
        ours = inspect.signature(robust.forward).parameters  # type: ignore[attr-defined]
        added = [p for p in inspect.signature(stock.forward).parameters if p not in ours]
        if added and "kwargs" not in ours:
            raise RuntimeError(
                explain(f"SpeechBrain's {name}.forward now takes {', '.join(added)}")
            )
