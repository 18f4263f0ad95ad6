"""The check that a model gives an utterance the same result in any batch."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robust_sb.audit.comparison import Pair, pairs
from robust_sb.audit.divergence import Divergence
from robust_sb.audit.trial import Mode, UncopyableError, find_divergence
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import along, as_tensor, frame_mask, to_lengths, to_num_frames
from robust_sb.ragged.relative import carry
from robust_sb.ragged.tensor import plain
from robust_sb.swap import given
from robust_sb.swap.defaults import choices_in, is_any_on

Run = Callable[[Any, Tensor, Tensor], Any]


def assert_batch_invariant(
    model: torch.nn.Module,
    x: Tensor,
    lengths: Tensor,
    *,
    run: Run | None = None,
    time_dim: int = 1,
    fill: float | None = None,
    atol: float = 1e-4,
    gradients: bool = True,
) -> None:
    """Assert that each row of a padded batch gives what it gives alone, in eval mode.

    The ``AssertionError`` names the row and the first module at which it differs. The model's modes
    and ``.grad`` are left as they were.

    Arguments
    ---------
    model : torch.nn.Module
    x : torch.Tensor
        A batch of at least two rows.
    lengths : torch.Tensor
        Their relative lengths. Empty rows stay in the batch but are not compared.
    run : callable, optional
        ``run(model, x, lengths)`` returns the output, or a tuple or dict that starts with it. By
        default the lengths go to ``encode``, to an argument for lengths, into
        ``src_key_padding_mask`` or ``attention_mask``, or else on a length-aware model's input.
    time_dim : int
        The time axis of ``x``.
    fill : float, optional
        What to write into the padding, such as 0 or NaN. The default is loud noise.
    atol : float
        The largest difference allowed. For gradients it is relative to the largest one, if over 1.
    gradients : bool
        Whether to compare the gradients of the input and the parameters too.

    Example
    -------
    >>> from robust_sb import Conv1d
    >>> conv = Conv1d(4, 5, in_channels=3, length_aware=True)
    >>> assert_batch_invariant(conv, torch.randn(3, 10, 3), torch.tensor([1.0, 0.6, 0.1]))
    """
    size, lengths = x.size(time_dim), as_tensor(lengths, x)
    num_frames = to_num_frames(lengths, size, x.size(0))
    if x.size(0) < 2 or not ((num_frames > 0) & (num_frames < size)).any():
        raise ValueError("The check needs at least two rows, and one with both frames and padding.")
    random = torch.Generator().manual_seed(0)
    garbage = 10 * torch.randn(x.shape, generator=random).to(x) if fill is None else fill
    x = torch.where(along(frame_mask(num_frames, size), x, time_dim), x.detach(), garbage)
    x.requires_grad_(gradients and x.is_floating_point())
    run = run or partial(_run_by_signature, time_dim=time_dim)

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.set_grad_enabled(gradients):
            lengths, full = to_lengths(num_frames, size), torch.ones(1, device=lengths.device)
            batched = _first(run(model, x.clone(), lengths))
            batch_loss = alone_loss = torch.zeros((), device=batched.device)
            for row, count in enumerate(num_frames.tolist()):
                if count == 0:
                    continue
                clip = x[row : row + 1].narrow(time_dim, 0, count)
                alone = _first(run(model, clip.clone(), full))
                pair = _pair(batched, alone, row, len(x))
                gap = math.nan if pair.alone.isnan().any() else pair.difference
                if pair.own is None or not gap <= atol:
                    divergence = Divergence(row, len(x), lambda pair: pair.difference > atol)
                    calls: list[Any] = [((model, clip, full), {}), ((model, x, lengths), {})]
                    with suppress(UncopyableError):
                        find_divergence(divergence, run, calls[0], calls[1], Mode.EVAL)
                    raise AssertionError(
                        f"Row {row} ({count} of {size} frames) differs by {gap:.3g} between the "
                        f"batch and alone. It first differs at {_place(model, divergence.module)}."
                    )
                weights = torch.randn(pair.alone.shape, generator=random).to(pair.alone)
                batch_loss = batch_loss + (pair.own * weights).sum()
                alone_loss = alone_loss + (pair.alone * weights).sum()
        if batch_loss.requires_grad:
            sources = {"the input": x, **dict(model.named_parameters())}
            _compare_gradients(sources, (batch_loss, alone_loss), atol)
    finally:
        for module, training in modes.items():
            module.training = training


def _run_by_signature(model: Any, x: Tensor, lengths: Tensor, time_dim: int) -> Any:
    call = given.encoder_of(model)
    names, frames = given.parameters(call), Frames.of(x, lengths, dim=time_dim)
    if "src_key_padding_mask" in names:
        return call(x, src_key_padding_mask=frames.padding_mask(x))
    kwargs = given.start_tokens(call, x)
    if "attention_mask" in names:
        return call(x, attention_mask=frames.mask(x).long(), **kwargs)
    if given.lengths_argument(names) is None:
        is_aware = is_any_on(choices_in(model))
        return call(carry(x, lengths, time_dim) if is_aware else x, **kwargs)
    args, kwargs = given.with_lengths(call, (x,), kwargs, lengths)
    return call(*args, **kwargs)


def _first(output: Any) -> Any:
    output = list(output.values()) if isinstance(output, Mapping) else output
    return output[0] if isinstance(output, tuple | list) and output else output


def _pair(batched: Tensor, alone: Tensor, row: int, rows: int) -> Pair:
    return next(iter(pairs(batched, alone, row, rows)), Pair(batched, None, plain(alone)))


def _place(model: torch.nn.Module, module: torch.nn.Module | None) -> str:
    path = next((path for path, part in model.named_modules() if part is module), "")
    kind = type(module if path else model).__name__
    return f"{path} ({kind})" if path else f"the model's own forward ({kind})"


def _compare_gradients(
    sources: dict[str, Tensor], losses: tuple[Tensor, Tensor], atol: float
) -> None:
    sources = {name: tensor for name, tensor in sources.items() if tensor.requires_grad}
    batched, alone = (
        torch.autograd.grad(loss, list(sources.values()), materialize_grads=True) for loss in losses
    )
    scale = max(1.0, *(float(gradient.abs().max()) for gradient in alone))
    for name, ours, theirs in reversed(list(zip(sources, batched, alone, strict=True))):
        gap = float((ours - theirs).abs().max())
        if not gap <= atol * scale:
            raise AssertionError(
                f"The outputs agree, but the gradient of {name} differs by {gap:.3g} between the "
                "batch and its rows alone."
            )
