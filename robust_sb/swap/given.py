"""Lengths that a caller passes in its own way: relative floats, integer counts or a padding mask.

Both an argument's name and its values must say that it holds lengths, and it must be clear which
tensor they belong to. A vector of gains or labels is therefore never taken for lengths.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import constant_under_compile, wrapped_by
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import counts_in_mask, on_host
from robust_sb.ragged.tensor import layout_of, plain

LENGTHS_ARGUMENTS = ("lengths", "wav_lens", "wav_len", "lens")

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Call = tuple[Args, Kwargs]
Function = Callable[..., Any]
_LENGTHS = re.compile(
    r"(?:(?:num|n)_?(?:frames|samples)|lens?|lengths?|counts|sizes|mask)$|^(?:lens?|lengths?)_"
)
_FILLERS = re.compile(r"(^|_)(padding|pad|attention|attn|rel|relative|abs|valid|frame|seq)(?=_|$)")
_OF_TARGETS = re.compile(r"^(tok|tgt|target|label|text|txt|out|dec|phn|phon|char|word|[yo]s?$)")
_MAIN = re.compile(r"^(xs?|src|inputs?|wavs?|sig|audio|speech|feat\w*|noisy|mix\w*)$")


def unwrap(module: object) -> Any:
    """The module inside any DDP, DataParallel, compile and checkpoint wrappers."""
    inner = wrapped_by(module)
    return module if inner is None else unwrap(inner)


def parameters(callee: Any) -> tuple[str, ...]:
    """The names of the arguments of a function, or of a module's ``forward``."""
    callee = unwrap(callee)
    if isinstance(callee, torch.jit.ScriptModule):
        schema = getattr(getattr(callee, "forward", None), "schema", None)
        return tuple(argument.name for argument in schema.arguments[1:]) if schema else ()
    if isinstance(callee, torch.nn.Module):
        return forward_parameters(type(callee))
    try:
        if inspect.ismethod(callee):
            return _names(callee.__func__)[1:]
        is_cached = inspect.isfunction(callee)
        return _names(callee) if is_cached else (*inspect.signature(callee).parameters,)
    except ValueError:  # Built-ins have no signature.
        return ()


def parameters_of(module: object, method: str) -> tuple[str, ...]:
    """``parameters`` for one method of a module, less ``self``."""
    is_call = method == "forward"
    return parameters(module) if is_call else parameters(getattr(type(module), method))[1:]


@constant_under_compile
def forward_parameters(kind: type) -> tuple[str, ...]:
    """The names of the arguments of a class's ``forward``, less ``self``."""
    return _names(kind.forward)[1:]  # type: ignore[attr-defined]


@lru_cache(4096)
def _names(function: Function) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def encoder_of(model: Any) -> Any:
    """A model's ``encode`` if it has one that takes input, else the model."""
    try:
        inspect.signature(model.encode).bind_partial(None)
    except (AttributeError, TypeError):  # The wrappers of transformers inherit one that takes none.
        return model
    except ValueError:  # A scripted method has no signature.
        pass
    return model.encode


def start_tokens(callee: Any, x: torch.Tensor) -> dict[str, torch.Tensor]:
    """One token for each row, if ``callee`` runs its decoder in the same call, as Whisper does."""
    if "decoder_input_ids" not in parameters(callee):
        return {}
    return {"decoder_input_ids": x.new_zeros(len(x), 1, dtype=torch.long)}


def lengths_argument(names: tuple[str, ...]) -> str | None:
    """The one among these argument names that takes relative lengths."""
    for name in LENGTHS_ARGUMENTS:
        if name in names:
            return name
    return None


def given_lengths(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The relative lengths among the arguments of a call, or None."""
    names = parameters(callee)
    return {**dict(zip(names, args, strict=False)), **kwargs}.get(lengths_argument(names) or "")


def with_lengths(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lengths: Any) -> Call:
    """The arguments of a call with ``lengths`` in their place, if ``callee`` has one for them."""
    names = parameters(callee)
    name = lengths_argument(names)
    if name is None:
        return args, kwargs
    place = names.index(name)
    if place < len(args):
        return (*args[:place], lengths, *args[place + 1 :]), kwargs
    return args, {**kwargs, name: lengths}


class Given(NamedTuple):
    """The argument called ``name`` holds the lengths of the tensor ``owner``."""

    name: str
    lengths: Tensor
    owner: Tensor

    @property
    def is_relative(self) -> bool:
        return self.lengths.dim() == 1 and self.lengths.is_floating_point()

    def readings(self) -> Iterator[Frames]:
        """The owner's frames for each pair of axes that may be batch and time, likeliest first."""
        shape, values = plain(self.owner).shape, plain(self.lengths)
        if values.dim() > 1 and _is_padded_on_the_left(self.name, values):
            return iter(())
        dims = [1, len(shape) - 1, *range(2, len(shape) - 1)]
        axes = [(dim, 0) for dim in dict.fromkeys(dims)] + [(0, 1)]
        found = []
        for dim, batch_dim in axes:
            if shape[batch_dim] == len(values) and (
                counts := _counts(values, shape[dim], len(shape))
            ):
                found.append((not counts.is_close, Frames(counts.each, dim, batch_dim)))
        return (frames for _, frames in sorted(found, key=lambda pair: pair[0]))


class _Counts(NamedTuple):
    each: Tensor
    is_close: bool  # The longest row fills the axis, or the relative lengths give whole numbers.


@cache
def names_for_lengths(names: tuple[str, ...]) -> tuple[str, ...]:
    """Those of a function's arguments whose name speaks of lengths or a mask."""
    return tuple(name for name in names if _LENGTHS.search(name.lower()))


@constant_under_compile
def takes_lengths(kind: type) -> bool:
    """Whether a class's ``forward`` has such an argument."""
    return hasattr(kind, "forward") and bool(names_for_lengths(forward_parameters(kind)))


def given_in(names: Sequence[str], call: Call) -> list[Given]:
    """The lengths in a call of a function whose arguments have these ``names``."""
    values = dict(zip(names, call[0], strict=False)) | call[1]
    holders = names_for_lengths(tuple(values))
    sequences = {
        name: x
        for name, x in values.items()
        if isinstance(x, Tensor) and name not in holders and x.dim() > 1 and _is_signal(x)
    }
    found: list[Given] = []
    for name in holders:
        value = values[name]
        if isinstance(value, list | tuple) and value and isinstance(value[0], int | float):
            value = torch.tensor(value, device="cpu")
        if isinstance(value, Tensor) and (value.dim() > 1) == ("mask" in name) and value.dim():
            owner = _owner(name, sequences)
            if owner is not None and not any(owner is other.owner for other in found):
                given = Given(name, value, owner)
                found += [given] if any(True for _ in given.readings()) else []
    return found


def _is_padded_on_the_left(name: str, mask: Tensor) -> bool:
    """Whether a mask marks left padding. It could be taken for an inverted mask on the right."""
    if mask.is_floating_point() or not mask.numel():
        return False
    rows = on_host(mask).reshape(len(mask), -1).bool()
    if re.search("attention_mask|features_mask", name):  # In transformers, 1 marks speech.
        return bool((rows[:, 1:] > rows[:, :-1]).any())
    return bool(rows.all(1).any() and rows[:, -1].all() and not rows.all())


def _is_signal(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _owner(name: str, sequences: dict[str, Tensor]) -> Tensor | None:
    stem = _FILLERS.sub("", _LENGTHS.sub("", name.lower()).strip("_")).strip("_").partition("_")[0]
    for other, x in sequences.items():
        if stem and other.lower().partition("_")[0].rstrip("s") == stem.rstrip("s"):
            return x
    if _OF_TARGETS.search(stem):
        return None
    tests = (
        lambda other, x: (layout := layout_of(x)) and layout.times,
        lambda other, x: x.dim() > 2,
        lambda other, x: _MAIN.search(other.lower()),
    )
    for test in tests:
        if len(set(map(id, sequences.values()))) > 1:
            sequences = {other: x for other, x in sequences.items() if test(other, x)} or sequences
    return next(iter(sequences.values())) if len(set(map(id, sequences.values()))) == 1 else None


def _counts(values: Tensor, size: int, rank: int) -> _Counts | None:
    """What ``values`` come to on an axis of ``size``, if they can be lengths along it."""
    if values.dim() > 1:
        counts = counts_in_mask(values) if values[0].numel() == size else None
        return None if counts is None else _Counts(torch.tensor(counts, device="cpu"), True)
    values = on_host(values).detach()
    if values.dtype == torch.bool or not (values >= 0).all():
        return None
    if values.is_floating_point() and values.max() <= 1 + 1e-6:
        exact = values.double() * size
        is_whole = bool(((exact - exact.round()).abs() < max(1e-3, size * 2e-7)).all())
        # Lengths of a waveform are whole numbers. Two axes could also be pooled features.
        rounded = _Counts(exact.round().long().clamp(max=size), is_whole)
        return rounded if is_whole or rank > 2 else None
    if values.max() > size or (values % 1).any():
        return None
    return _Counts(values.long(), bool(values.max() == size))
