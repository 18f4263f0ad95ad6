"""Measure the shortest input that a model can run, by running it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robust_sb.core.diagnosis import (
    NotFiniteError,
    first_true,
    is_finite,
    is_out_of_memory,
    is_too_short,
    tensors_in,
)
from robust_sb.core.snapshot import preserved
from robust_sb.swap.given import start_tokens, with_lengths
from robust_sb.swap.statistics import fill_in_statistics

_MAX_ELEMENTS = 2**19
_LOOK_BACK = 16
_LENGTH_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError, ZeroDivisionError)


def min_input_length(model: Callable[..., Any], example: Tensor) -> int:
    """The fewest steps along dimension 1 of ``example`` at which ``model`` runs and stays finite.

    The model runs in eval mode on ``example``, cut or repeated to each length tried. Its weights,
    buffers and modes and the random state are left as they were.

    A failure counts as "too short" only if the same input passes when it is longer. Any other error
    is raised as it is.

    Arguments
    ---------
    model : module or function
        Called with the input, and with full relative lengths if it has an argument named
        ``lengths``, ``wav_lens`` or ``wav_len``.
    example : torch.Tensor
        A ``[batch, time, ...]`` input on the model's device. It may itself be too short.

    Example
    -------
    >>> from speechbrain.nnet.CNN import Conv1d
    >>> min_input_length(Conv1d(8, 31, in_channels=4), torch.randn(1, 100, 4))
    16
    """
    if not isinstance(example, Tensor) or example.dim() < 2 or example.numel() == 0:
        got = list(example.shape) if isinstance(example, Tensor) else type(example).__name__
        raise ValueError(f"example must be a non-empty [batch, time, ...] tensor, not {got}.")
    if not is_finite(example):
        raise ValueError("example holds NaN or infinity. Pass ordinary input, such as noise.")
    with preserved(model) as modules:
        for module in modules:
            module.training = False
        fill_in_statistics(modules, example.device)
        return search_min_length(model, example)


def search_min_length(model: Callable[..., Any], example: Tensor) -> int:
    """``min_input_length`` for a model that is ready for eval and whose state does not matter."""

    def passes(length: int) -> bool:
        try:
            run_at_length(model, example, length)
        except _LENGTH_ERRORS as error:
            if is_out_of_memory(error) or isinstance(error, NotImplementedError):
                raise
            return False
        return True

    enough = _length_that_passes(model, example)
    while True:
        enough = first_true(passes, enough)
        # A model that takes only some lengths, such as multiples of 4, can stop bisection early.
        below = range(enough - 2, max(enough - 2 - _LOOK_BACK, 0), -1)
        shorter = next(filter(passes, below), None)
        if shorter is None:
            return enough
        enough = shorter


@torch.no_grad()
def run_at_length(model: Callable[..., Any], example: Tensor, length: int) -> Any:
    """Run on ``example`` cut or repeated to ``length``; raise unless the result is usable."""
    x = example[:, torch.arange(length, device=example.device) % example.size(1)]
    output = call_with_lengths(model, x)
    if not is_finite(output):
        raise NotFiniteError(f"The model gives NaN or infinity for an input of length {length}.")
    first = next(tensors_in(output), None)
    if first is not None and first.numel() == 0:
        raise NotFiniteError(f"The model gives an empty output for an input of length {length}.")
    return output


def call_with_lengths(function: Callable[..., Any], x: Tensor) -> Any:
    """Call ``function`` on a batch without padding, with relative lengths if it takes them."""
    full = torch.ones(len(x), device=x.device)
    args, kwargs = with_lengths(function, (x,), start_tokens(function, x), full)
    return function(*args, **kwargs)


def _length_that_passes(model: Callable[..., Any], example: Tensor) -> int:
    length = example.size(1)
    limit = max(_MAX_ELEMENTS * length // example[0].numel(), 4 * length)
    while True:
        try:
            run_at_length(model, example, length)
            return length
        except _LENGTH_ERRORS as error:
            if isinstance(error, NotFiniteError):  # NaN has many causes, so it earns fewer tries.
                limit = min(limit, max(8 * example.size(1), 1024))
            elif not is_too_short(error):
                raise
            length *= 2
            if length > limit:
                raise
