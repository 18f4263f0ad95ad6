"""Our errors, and saying what went wrong in a forward pass and in which module."""

import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

_TOO_SHORT = re.compile(
    r"Padding size should be less than|Padding value causes wrapping|Kernel size can't be greater"
    r"|Output size is too small|Invalid computed output size|Calculated padded input size"
    r"|Expected more than 1 (value per channel|spatial element)|maximum size for tensor at dim"
    r"|cannot reshape tensor of 0 elements|non-zero (size|dim)|expected 0 < n_fft"
    r"|Length of all samples has to be greater than 0|sequence length to be larger than 0"
    r"|choose a window size|too short|array of sliding blocks|negative dimensions"
)
# cuBLAS, cuDNN and cuFFT say ALLOC_FAILED or ALLOCATION_FAILED.
_OUT_OF_MEMORY = re.compile(r"out.of.memory|allocate|alloc(ation)?_failed|bad_alloc", re.IGNORECASE)


class InputTooShortError(RuntimeError):
    """A layer got fewer frames than it can work with.

    Attributes
    ----------
    length : int
        The number of frames given.
    needed : int
        The fewest frames that would do.
    where : str
        The layer's path in its model.
    """

    def __init__(self, length: int, needed: int = 1, where: str = "The layer") -> None:
        super().__init__(length, needed, where)
        self.length = length
        self.needed = needed
        self.where = where

    def __str__(self) -> str:
        return (
            f"{self.where} got {self.length} frames and needs at least {self.needed}. Remove empty "
            "utterances with MinLengthSampler, or run `robust-sb check` to list them."
        )


class NotFiniteError(ValueError):
    """A result holds NaN or infinity, which first appeared in ``module`` if that is known."""

    def __init__(self, message: str, module: str | None = None) -> None:
        super().__init__(message)
        self.module = module


def is_too_short(error: BaseException) -> bool:
    """Whether ``error`` is one of torch's ways, or ours, of saying that an axis is too short."""
    return isinstance(error, InputTooShortError) or bool(_TOO_SHORT.search(str(error)))


def first_true(test: Callable[[int], bool], high: int, low: int = 0) -> int:
    """The least ``n`` above ``low`` that passes ``test``, given that ``high`` does.

    It gallops up before it bisects, since short inputs are the cheap ones.
    """
    step = 1
    while high - low > 1:
        middle = min(low + step, (low + high) // 2)
        if test(middle):
            high = middle
        else:
            low, step = middle, step * 4
    return high


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host or the device ran out of memory."""
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or bool(_OUT_OF_MEMORY.search(str(error)))


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def is_finite(value: Any) -> bool:
    """Whether every tensor in ``value`` is free of NaN and infinity."""
    for tensor in tensors_in(value):
        tensor = tensor.detach().to_dense()
        if tensor.is_floating_point() and tensor.numel():
            tensor = torch.stack(tensor.aminmax())  # Keeps NaN, and is faster than testing each.
        if not tensor.isfinite().all():
            return False
    return True


def has_nan(value: Any) -> bool:
    """Whether any tensor in ``value`` holds NaN. It waits for a device once."""
    found = [x.isnan().any() for x in tensors_in(value) if x.layout == torch.strided]
    return bool(found) and bool(torch.stack([x.to(found[0].device) for x in found]).any())


def module_that_raised(error: BaseException, root: Module) -> str | None:
    """The path in ``root`` of the innermost module that was running when ``error`` was raised."""
    paths = {id(module): path for path, module in root.named_modules() if path}
    owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((paths[owner] for owner in reversed(owners) if owner in paths), None)


@contextmanager
def watch_for_nan(root: Module) -> Iterator[list[str]]:
    """Yield a list that gets the path of the first module in ``root`` with non-finite output."""
    found: list[str] = []

    def watch(path: str, module: Module, args: Any, output: Any) -> None:
        if not found and not is_finite(output):
            found.append(path)

    with ExitStack() as hooks:
        for path, module in root.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(watch, path)))
        yield found


@contextmanager
def watch_gradients(root: Module) -> Iterator[list[str]]:
    """Yield a list that gets the path of each weight with a non-finite gradient, the source first.

    Such a gradient is replaced by zeros, so that an optimiser's step leaves the weights usable.
    """
    found: list[str] = []

    def watch(path: str, gradient: Tensor) -> Tensor | None:
        if is_finite(gradient):
            return None
        found.append(path)
        return torch.zeros_like(gradient)

    with ExitStack() as hooks:
        for path, weight in root.named_parameters():
            if weight.requires_grad and not is_lazy(weight):
                hooks.enter_context(weight.register_hook(partial(watch, path)))
        yield found


def describe(error: BaseException) -> str:
    """The error's type and message on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def brief(error: BaseException) -> str:
    """The start of ``describe``, to go inside a message."""
    return describe(error)[:200]


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot act on the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
