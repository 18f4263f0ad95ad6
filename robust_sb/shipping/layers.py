"""Write a chain's links as layers, each in the plainest form that gives its output."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from speechbrain.lobes.models.transformer.TransformerASR import EncoderWrapper, TransformerASR
from speechbrain.nnet.containers import LengthsCapableSequential
from torch import Tensor, nn

from robust_sb.ragged.tensor import plain
from robust_sb.shipping.chain import ExportError, Link, is_close, title_of
from robust_sb.shipping.parts import INPUT, LENGTHS, ROWS


def layer_for(link: Link, paths: Mapping[int, str]) -> str:
    """The YAML of a layer that does what ``link`` did. ``paths`` has the YAML's modules by ID."""
    event = link.event
    for text, layer in _stock_layers(link, paths.get(id(event.target))):
        with suppress(TypeError, RuntimeError, IndexError, AttributeError), torch.no_grad():
            y = LengthsCapableSequential(layer)(link.x.clone(), link.x.new_ones(1))
            if is_close(plain(y), link.y):
                return text

    def argument(value: Any) -> str:
        if not isinstance(value, Tensor):
            return as_yaml(value, title_of(event))
        if _is_lengths(value) or (value.shape == link.x.shape and torch.equal(value, link.x)):
            return LENGTHS if _is_lengths(value) else INPUT
        raise ExportError(
            f"The recipe gives {title_of(event)} another tensor besides its input and the lengths, "
            "and a model's folder holds one chain of layers. Put that call, and what leads to both "
            "tensors, into one module of the YAML."
        )

    args = list(map(argument, event.args))
    if title_of(event) in ("view", "reshape") and args[1:2] == ["1"]:  # The batch had one row.
        args[1] = ROWS
    kwargs = ", ".join(f"{name}: {argument(value)}" for name, value in event.kwargs.items())
    function = paths.get(id(event.target))
    fields = {
        "function": f"!ref <{function}>" if function else _operator(event.target),
        "args": f"[{', '.join(args)}]",
        "kwargs": kwargs and f"{{{kwargs}}}",
        "method": event.method != "__call__" and event.method,
        "output": link.path and as_yaml(list(link.path)),
    }
    return "!new:robust_sb.Call" + "".join(f"\n    {k}: {v}" for k, v in fields.items() if v)


def as_yaml(value: Any, reader: str = "its searcher") -> str:
    """A constant, in one line. ``reader`` is who the recipe gives it to."""
    if isinstance(value, list):
        return f"[{', '.join(as_yaml(item, reader) for item in value)}]"
    if isinstance(value, tuple):
        return f"!apply:tuple [{as_yaml(list(value), reader)}]"
    if isinstance(value, slice):
        return f"!apply:slice {as_yaml([value.start, value.stop, value.step], reader)}"
    if isinstance(value, float):
        return f"!!float {value!r}"
    if isinstance(value, str | int | None):
        return json.dumps(value, ensure_ascii=False)
    raise ExportError(
        f"The recipe gives {reader} a {type(value).__name__} that its script made, which a YAML "
        "cannot hold. Put that call into a module of the YAML."
    )


def _stock_layers(link: Link, path: str | None) -> Iterator[tuple[str, nn.Module]]:
    module = link.event.target
    if path is None:
        yield "!new:torch.nn.LogSoftmax {dim: -1}", nn.LogSoftmax(-1)
        yield "!new:torch.nn.Flatten", nn.Flatten()
    elif isinstance(module, TransformerASR):
        wrapper = f"!new:{EncoderWrapper.__module__}.EncoderWrapper"
        yield f"{wrapper}\n    transformer: !ref <{path}>", EncoderWrapper(module)
    elif LengthsCapableSequential(module).takes_lengths[0] or not any(
        map(_is_lengths, (*link.event.args, *link.event.kwargs.values()))
    ):
        yield f"!ref <{path}>", module


def _is_lengths(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.tolist() == [1]


def _operator(function: Any) -> str:
    name = torch.overrides.resolve_name(function) or ""
    if name.endswith(".__get__"):  # A property, such as mT.
        return f"!apply:operator.attrgetter [{name.split('.')[-2]}]"
    if not name:
        raise ExportError(f"The recipe calls {function}, which a YAML cannot name.")
    return f"!name:{name}"
