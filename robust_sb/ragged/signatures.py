"""The one lookup of how a module or function takes lengths."""

import inspect
from functools import lru_cache
from typing import Any

import torch

from robust_sb.compat.torch_internals import constant_under_compile, wrapped_by

LENGTHS_ARGUMENTS = ("lengths", "wav_lens", "wav_len", "lens")

Call = tuple[tuple[Any, ...], dict[str, Any]]


def unwrap(module: Any) -> Any:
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
        return (
            _names(callee)
            if inspect.isfunction(callee)
            else (*inspect.signature(callee).parameters,)
        )
    except ValueError:  # Built-ins have no signature.
        return ()


@constant_under_compile
def forward_parameters(kind: type) -> tuple[str, ...]:
    """The names of the arguments of a class's ``forward``, less ``self``."""
    return _names(kind.forward)[1:]  # type: ignore[attr-defined]


@lru_cache(4096)
def _names(function: Any) -> tuple[str, ...]:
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
