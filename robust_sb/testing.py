"""The check that a model gives an utterance the same result in any batch."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.core.lengths import along, as_tensor, frame_mask, to_lengths, to_num_frames
from robust_sb.swap.cargo import carry
from robust_sb.swap.carrier import plain
from robust_sb.swap.signatures import (
    encoder_of,
    lengths_argument,
    parameters,
    start_tokens,
    with_lengths,
)

Run = Callable[[Any, Tensor, Tensor], Any]
Trace = dict[tuple[str, int], Tensor]  # By module path and call number, in order of completion.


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
        ``src_key_padding_mask`` or ``attention_mask``, or else on the input, as by ``carry``.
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
                gap = _difference(batched, alone, row)
                if not gap <= atol:
                    traces = _trace(model, run, x, lengths), _trace(model, run, clip, full)
                    culprit = _first_difference(model, *traces, row, x.size(0), atol)
                    raise AssertionError(
                        f"Row {row} ({count} of {size} frames) differs by {gap:.3g} between the "
                        f"batch and alone. It starts to differ at {culprit}."
                    )
                weights = torch.randn(alone.shape, generator=random).to(alone)
                batch_loss = batch_loss + (_crop(batched, alone, row) * weights).sum()
                alone_loss = alone_loss + (alone * weights).sum()
        if batch_loss.requires_grad:
            sources = {"the input": x, **dict(model.named_parameters())}
            _compare_gradients(sources, (batch_loss, alone_loss), atol)
    finally:
        for module, training in modes.items():
            module.training = training


def _run_by_signature(model: Any, x: Tensor, lengths: Tensor, time_dim: int) -> Any:
    call = encoder_of(model)
    names, frames = parameters(call), Frames.of(x, lengths, dim=time_dim)
    if "src_key_padding_mask" in names:
        return call(x, src_key_padding_mask=frames.padding_mask(x))
    kwargs = start_tokens(call, x)
    if "attention_mask" in names:
        return call(x, attention_mask=frames.mask(x).long(), **kwargs)
    if lengths_argument(names) is None:
        return call(carry(x, lengths, time_dim), **kwargs)
    args, kwargs = with_lengths(call, (x,), kwargs, lengths)
    return call(*args, **kwargs)


def _first(output: Any) -> Any:
    output = list(output.values()) if isinstance(output, Mapping) else output
    return plain(output[0] if isinstance(output, tuple | list) and output else output)


def _trace(model: torch.nn.Module, run: Run, x: Tensor, lengths: Tensor) -> Trace:
    trace: Trace = {}
    calls: Counter[str] = Counter()

    def record(path: str, module: Any, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and isinstance(_first(output), Tensor):
            trace[path, calls[path]] = _first(output).detach().clone()
            calls[path] += 1

    hooks = [
        module.register_forward_hook(partial(record, path))
        for path, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
    ]
    try:
        with torch.no_grad():
            run(model, x.clone(), lengths)
        return trace
    finally:
        for hook in hooks:
            hook.remove()


def _crop(batched: Tensor, alone: Tensor, row: int) -> Tensor:
    """The part of the batch's output that corresponds to ``alone``, wherever its axes are."""
    index = [slice(size) for size in alone.shape]
    axes = [a for a, size in enumerate(alone.shape) if size == 1 < batched.size(a)]
    index[axes[0] if axes else 0] = slice(row, row + 1)
    return batched[tuple(index)]


def _difference(batched: Tensor, alone: Tensor, row: int) -> float:
    if batched.dim() != alone.dim() or _crop(batched, alone, row).shape != alone.shape:
        return float("inf")
    own, alone = _crop(batched, alone, row).detach(), alone.detach()
    return float(torch.where(own == alone, 0, (own - alone).abs()).max())


def _first_difference(
    model: torch.nn.Module, batched: Trace, alone: Trace, row: int, batch_size: int, atol: float
) -> str:
    for key, output in alone.items():
        other = batched.get(key)
        by_row = other is not None and (other.shape[:1], output.shape[:1]) == ((batch_size,), (1,))
        if other is not None and by_row and not _difference(other, output, row) <= atol and key[0]:
            return f"{key[0]} ({type(model.get_submodule(key[0])).__name__})"
    return f"the model's own forward ({type(model).__name__})"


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
