"""Input that is too short for a module: extend it with zeros to the least that runs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robust_sb.audit.trial import Mode, UncopyableError, must_propagate, trial
from robust_sb.audit.verdict import record_of
from robust_sb.compat import torch_internals as internals
from robust_sb.core.context import extending
from robust_sb.core.diagnosis import InputTooShortError, first_true, has_nan, is_too_short
from robust_sb.core.padding import extend
from robust_sb.ragged.notices import Site, suppress_length_warnings
from robust_sb.ragged.tensor import plain
from robust_sb.swap.given import Call, Function, given_in, names_for_lengths

MAX_SAMPLES, MAX_FRAMES = 1 << 15, 1 << 10  # How far a waveform and other input are extended.
_MAX_CHANNELS = 8  # Of a waveform.
_DEVIATIONS = frozenset(["std", "var", "std_mean", "var_mean"])

CallAt = Callable[[int], Call]  # A call's arguments, extended to at least this size.


class Extension(NamedTuple):
    """Input runs once its axis ``dim`` has ``size``. The ``kept`` axes of its outputs follow it.

    They are given as an output's number and its dimension, which is None for counts of frames.
    """

    dim: int
    size: int
    kept: tuple[tuple[int, int | None], ...]

    @staticmethod
    def find(
        function: Function, call_at: CallAt, dim: int, low: int, limit: int
    ) -> "Extension | None":
        """Search from ``low`` to ``limit`` frames for the fewest with which ``function`` runs."""
        outputs: dict[int, list[Any] | None] = {}

        def runs(size: int) -> bool:
            if size not in outputs:
                outputs[size] = _outputs_of_copy(function, call_at(size))
            return outputs[size] is not None

        enough = low
        while enough < limit and not runs(enough := min(2 * enough + 1, limit)):
            pass
        if enough <= low or not runs(enough):
            return None
        size = first_true(runs, enough, low)
        # Sizes coincide, so one more frame has to show which axes are the input's.
        now, longer = outputs[size] or [], outputs[size + 1] if runs(size + 1) else None
        kept = set(_axes_of_size(now, size))
        kept &= set(_axes_of_size(longer, size + 1)) if longer else {(n, dim) for n, _ in kept}
        return Extension(dim, size, tuple(kept))

    def run(self, function: Function, call_at: CallAt, count: int) -> Any:
        """The output for ``count`` frames. Where it is as long as its input, it is cut to those."""
        args, kwargs = call_at(self.size)
        leaves, spec = internals.tree_flatten(function(*args, **kwargs))
        for number, dim in self.kept:
            y = leaves[number]
            leaves[number] = y.clamp(max=count) if dim is None else y.narrow(dim, 0, count)
        return internals.tree_unflatten(leaves, spec)

    def warn(self, site: Site, module: object) -> None:
        """Tell the user, once for each model, that ``module`` has had its input extended."""
        message = f"needs {self.size} frames or samples, and extends fewer with zeros."
        site.warn("fallback", f"{site.label(module)} {message}")


def limit_for(x: Tensor, dim: int) -> int:
    """How far ``x`` may be extended. Attention would not fit in memory at a waveform's limit."""
    width = x.shape[1:].numel() // max(x.size(dim), 1)
    return MAX_SAMPLES if x.is_floating_point() and width <= _MAX_CHANNELS else MAX_FRAMES


def at_any_length(
    module: object,
    site: Site,
    function: Function,
    names: tuple[str, ...],
    call: Call,
    dim: int = -1,
) -> Any:
    """Call ``function``, a method of ``module`` whose arguments have these ``names``.

    A clip or a whole batch that is too short for it is extended, most likely along ``dim``.
    """
    x = next((a for a in (*call[0], *call[1].values()) if isinstance(a, Tensor) and a.dim()), None)
    record = record_of(module)
    with extending():
        try:
            output = function(*call[0], **call[1])
        except Exception as error:
            is_said = is_too_short(error)
            if (
                x is None
                or not x.numel()
                or must_propagate(error)
                or not (is_said or _may_mean_too_short(error))
            ):
                raise
            if found := _run_extended(module, site, function, names, call, x, dim, is_said):
                return found[0]
            raise
        # Looking for NaN waits for a device, so only input that is shorter than any before is.
        if x is None or not 0 < (size := x.shape[1:].numel()) < record.least_finite:
            return output
        if x.is_meta or internals.is_transformed() or not has_nan(plain(output)):
            record.least_finite = size
        elif _has_std_of_one_frame(function, call):
            return (_run_extended(module, site, function, names, call, x, dim, True) or [output])[0]
        return output


def finite_on_one_frame(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``function`` so that one frame's deviation is 0, as it is in a ragged tensor."""
    with _OneFrame() as mode:
        output = function(*args, **kwargs)
    if mode.has_met_one and has_nan(plain(output)):  # It has divided by that.
        raise InputTooShortError(1, 2)
    return output


def _may_mean_too_short(error: Exception) -> bool:
    """Whether ``error`` has a type that libraries raise for short input, in any words."""
    return isinstance(error, RuntimeError | ValueError | IndexError | AssertionError)


class _OneFrame(TorchFunctionMode):
    has_met_one = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in _DEVIATIONS and args:
            spread, *mean = y if isinstance(y, tuple) else (y,)
            if spread.numel() == args[0].numel():
                self.has_met_one, zeros = True, torch.zeros_like(spread)
                return (zeros, args[0].reshape(zeros.shape)) if mean else zeros
        return y


def _has_std_of_one_frame(function: Function, call: Call) -> bool:
    mode = _OneFrame()
    with suppress(UncopyableError), trial(function, call, Mode.CURRENT, False) as clone, mode:
        clone.call()
    return mode.has_met_one


def _run_extended(
    module: object,
    site: Site,
    function: Function,
    names: tuple[str, ...],
    call: Call,
    x: Tensor,
    likeliest: int,
    is_sure: bool,
) -> list[Any]:
    """A list of the output for ``x`` extended along whichever axis helps. Empty if none does.

    Unless it ``is_sure`` that ``x`` is too short, longer input has to run too. Otherwise a wrong
    number of features would be mended with zeros.
    """
    function, known = partial(finite_on_one_frame, function), record_of(module).extensions
    given = next((each for each in given_in(names, call) if each.owner is x), None)
    dims = [frames.dim for frames in given.readings()] if given else []
    dims += [likeliest % x.dim(), *sorted(range(1, x.dim()), key=x.size)]

    def kind(dim: int) -> Any:
        others = x.shape[1:dim], x.shape[dim + 1 :], len(x) == 1
        return names, len(call[0]), *call[1], internals.count_training(module), *others

    for dim in sorted(dict.fromkeys(dims), key=lambda dim: kind(dim) not in known):
        call_at, count = partial(_with_longer_input, names, call, x, dim), x.size(dim)
        extension = known.get(kind(dim))
        if extension is None or extension.size <= count or not is_sure:
            extension = Extension.find(function, call_at, dim, count - 1, limit_for(x, dim))
            if extension and not is_sure:
                longer = (
                    _outputs_of_copy(function, call_at(extension.size + more)) for more in (1, 2)
                )
                extension = extension if extension.size > count and all(longer) else None
        if extension:
            if extension.size > count:
                known[kind(dim)] = extension
                extension.warn(site, module)
            with suppress_length_warnings():
                return [extension.run(function, call_at, count)]
    return []


def _with_longer_input(names: tuple[str, ...], call: Call, x: Tensor, dim: int, size: int) -> Call:
    """``call`` with ``x`` extended, and so its lengths and the tensors that run along with it."""
    count, given = x.size(dim), given_in(names, call)
    if size <= count:  # Its rows keep their own lengths.
        return call

    def is_along(y: Any) -> bool:
        is_alike = isinstance(y, Tensor) and y.dim() > dim and y.size(dim) == count
        return is_alike and len(y) == len(x) and (y.shape == x.shape or count > 1)

    # A mask has no part in a trial of another axis than its own.
    fitting = (each for each in given if each.lengths.dim() == 1 or count in each.lengths.shape[1:])
    lengths = {each.name for each in fitting if is_along(each.owner)}

    def grown(name: str, value: Any) -> Any:
        if name in lengths:
            return grown_lengths(value, count, size)
        if names_for_lengths((name,)):
            return size if type(value) is int and value == count else value
        return extend(value, dim, size) if is_along(value) else value

    args = [grown(names[i] if i < len(names) else "", value) for i, value in enumerate(call[0])]
    return tuple(args), {name: grown(name, value) for name, value in call[1].items()}


def grown_lengths(lengths: Any, count: int, size: int) -> Any:
    """Counts, relative lengths or a mask of ``count`` frames, for rows that all fill ``size``."""
    if not isinstance(lengths, Tensor):
        return type(lengths)(grown_lengths(torch.tensor(lengths), count, size).tolist())
    if lengths.dim() > 1:
        dim = max(dim for dim in range(1, lengths.dim()) if lengths.size(dim) == count)
        return lengths.narrow(dim, 0, 1).repeat_interleave(size, dim)
    is_relative = lengths.is_floating_point() and lengths.max() <= 1 + 1e-6
    return torch.full_like(lengths, 1 if is_relative else size)


def _outputs_of_copy(function: Function, call: Call) -> list[Any] | None:
    """The leaves of the output that a copy of ``function`` gives. None if it raises."""
    try:
        try:
            with trial(function, call, Mode.CURRENT, in_fp32=False) as clone:
                return internals.tree_leaves(clone.call())
        except UncopyableError:  # The call raises on stock, so there is no result to spoil.
            with extending(), suppress_length_warnings(), torch.no_grad():
                return internals.tree_leaves(function(*call[0], **call[1]))
    except Exception as error:
        if must_propagate(error):
            raise
        return None


def _axes_of_size(leaves: list[Any], size: int) -> Iterator[tuple[int, int | None]]:
    for number, y in enumerate(leaves):
        if isinstance(y, Tensor):
            yield from ((number, dim) for dim, n in enumerate(y.shape) if n == size)
            if y.dim() == 1 and not y.is_floating_point() and (y == size).all():
                yield number, None
