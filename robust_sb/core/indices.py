"""Check indices before a device uses them. On CUDA, one that is out of range ends the process."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from robust_sb.compat.torch_internals import before_each_operator

_ALONG_A_DIM = ("gather", "scatter", "index_select", "index_add", "index_copy", "index_fill")


def checking_indices(*values: Any) -> AbstractContextManager[None]:
    """Within this, a bad index raises ``IndexError``. It does so anyway on a CPU."""
    is_needed = any(isinstance(x, Tensor) and x.device.type != "cpu" for x in values)
    return before_each_operator(_check) if is_needed else nullcontext()


def _check(name: str, args: Any) -> None:
    name = name.removeprefix("aten::").lstrip("_")
    if name.startswith((*_ALONG_A_DIM, "index_reduce")):
        _require(args[2], args[0].size(args[1]) if args[0].dim() else 1)
    elif name == "index" or name.startswith("index_put"):
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.element_size() == 1
            if index is not None and not is_mask:
                _require(index, args[0].size(dim))
            dim += index.dim() if is_mask else 1
    elif name in ("embedding", "take", "put", "put_"):
        _require(args[1], len(args[0]) if name == "embedding" else args[0].numel())
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        _require(args[1].masked_fill(args[1] == args[4], 0), args[0].size(int(args[0].dim() > 1)))


def _require(index: Tensor, size: int) -> None:
    if ((index < -size) | (index >= size)).any():
        raise IndexError(f"an index is out of range for a dimension of size {size}")
