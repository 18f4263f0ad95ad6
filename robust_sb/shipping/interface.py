"""Say in YAML what a SpeechBrain interface needs in order to do what a recipe's chain did.

An entry is YAML already, a dict or list of entries, or a tuple of a tag and such a dict or list.
"""

import inspect
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import torch
from sentencepiece import SentencePieceProcessor
from speechbrain.dataio.encoder import CategoricalEncoder, CTCTextEncoder
from speechbrain.decoders.ctc import CTCBaseSearcher
from speechbrain.decoders.transducer import TransducerBeamSearcher
from speechbrain.lobes.models.transformer.TransformerASR import EncoderWrapper, TransformerASR
from speechbrain.nnet.containers import LengthsCapableSequential
from torch import Tensor, nn

from robust_sb.ragged.tensor import plain
from robust_sb.shipping.chain import Chain, ExportError, Link, is_close, title_of
from robust_sb.shipping.parts import INPUT, LENGTHS, ROWS
from robust_sb.swap.policy import Policy

_CONTAINER = "nnet.containers.LengthsCapableSequential"
_IDENTITY = "!new:torch.nn.Identity"


class Plan(NamedTuple):
    """The interface's name, its YAML, and its tokenizer or label encoder with that one's key."""

    interface: str
    entries: dict[str, Any]
    vocabulary: dict[str, Any]


def plan_for(chain: Chain, paths: Mapping[int, str], policy: Policy, silence: int) -> Plan:
    """``paths`` has, by ID, what follows ``!ref`` to name each module of the recipe's YAML.

    ``silence`` is the policy's, in samples.
    """
    layers: dict[str, Any] = {}
    for link in chain.links:
        path = paths.get(id(link.event.target), "")
        is_free = path.isidentifier() and path not in layers and not hasattr(nn.ModuleDict, path)
        layers[path if is_free else f"layer{len(layers)}"] = _layer_for(link, path)
    # With our container and decoders, stock's own interfaces treat a batch as the test did.
    home, aware = ("robust_sb", True) if policy.length_aware else ("speechbrain", False)
    first = {"length_aware": "carry"} if aware else {}
    if silence:
        first["silence"] = f"!new:robust_sb.PadWithSilence [{silence}]"

    def container(count: int | None = None) -> Any:
        named = first | (dict(islice(layers.items(), count)) or {"layer0": _IDENTITY})
        return f"!new:{'robust_sb' if first else home}.{_CONTAINER}", named

    if chain.search is None:  # The last layer with weights classifies what the others embed.
        targets = enumerate(link.event.target for link in chain.links)
        split = max(
            (i for i, t in targets if isinstance(t, nn.Module) and t.state_dict()), default=0
        )
        modules = {
            "compute_features": _IDENTITY,
            "mean_var_norm": (f"!new:speechbrain.{_CONTAINER}", [_IDENTITY]),
            "embedding_model": container(split),
            "classifier": ("!new:torch.nn.Sequential", list(layers.values())[split:]),
        }
        return Plan("EncoderClassifier", {"modules": modules}, {"label_encoder": _classes(chain)})

    searcher, entries = chain.search.target, dict[str, Any](modules={"encoder": container()})
    if isinstance(
        searcher, CTCBaseSearcher
    ):  # The interface builds it, with the tokenizer's units.
        names = inspect.signature(CTCBaseSearcher).parameters.keys() - {"vocab_list"}
        values = {name: getattr(searcher, name) for name in sorted(names)}
        values["blank_skip_threshold"] = math.exp(searcher.blank_skip_threshold)
        values |= {"length_aware": True} if aware else {}
        entries["test_beam_search"] = {k: _constant(v) for k, v in values.items() if v is not None}
        entries["decoding_function"] = f"!name:{home}.decoders.ctc.{type(searcher).__name__}"
    elif not isinstance(searcher, nn.Module):
        blank = {"blank_id": _constant(chain.search.kwargs["blank_id"])}
        entries["decoding_function"] = f"!name:{home}.decoders.ctc_greedy_decode", blank
    elif id(searcher) in paths:
        entries["modules"]["decoder"] = f"!ref <{paths[id(searcher)]}>"
        entries["transducer_beam_search"] = str(isinstance(searcher, TransducerBeamSearcher))
    else:
        raise ExportError(f"The script builds its {title_of(chain.search)}. Build it in the YAML.")
    interface = "EncoderASR" if "decoding_function" in entries else "EncoderDecoderASR"
    units = getattr(searcher, "vocab_list", None)
    for each in chain.vocabularies:
        is_pieces = isinstance(each, SentencePieceProcessor)
        if is_pieces and units in (None, each.id_to_piece(list(range(len(each))))):
            return Plan(interface, entries, {"tokenizer": each})
    if units:
        return Plan(interface, entries, {"tokenizer": _encoder(CTCTextEncoder, units)})
    if not chain.vocabularies:
        raise ExportError(
            "Only SentencePiece and label encoders export as tokenizers, so Whisper does not."
        )
    labels = _labels(chain.vocabularies[0])
    options = {"labels": _constant(labels), "separator": _constant("" if " " in labels else " ")}
    return Plan(interface, entries | {"tokenizer": ("!new:robust_sb.Labels", options)}, {})


def _classes(chain: Chain) -> CategoricalEncoder:
    width = chain.links[-1].y.size(-1)
    found = [e for e in chain.vocabularies if isinstance(e, CategoricalEncoder) and len(e) <= width]
    if len(found := [each for each in found if len(each) == width] or found) > 1:
        raise ExportError(f"{len(found)} label encoders fit the {width} scores. Use only one.")
    return _encoder(CategoricalEncoder, _labels(found[0], width))


def _labels(encoder: CategoricalEncoder, count: int = 0) -> list[Any]:
    """By index. An output that has no label gets its number."""
    return [encoder.ind2lab.get(i, f"<{i}>") for i in range(max(count, max(encoder.ind2lab) + 1))]


def _encoder(kind: type[CategoricalEncoder], labels: list[Any]) -> CategoricalEncoder:
    (encoder := kind()).update_from_iterable(labels, sequence_input=False)
    return encoder


def _layer_for(link: Link, path: str) -> Any:
    """A stock layer if one gives the link's output, and else a ``Call``."""
    event = link.event
    for entry, layer in _stock_layers(link, path):
        with suppress(TypeError, RuntimeError, IndexError, AttributeError), torch.no_grad():
            y = LengthsCapableSequential(layer).eval()(link.x.clone(), link.x.new_ones(1))
            if is_close(plain(y), link.y):
                return entry

    def argument(value: object) -> str:
        if isinstance(value, Tensor) and (_is_lengths(value) or torch.equal(value, link.x)):
            return LENGTHS if _is_lengths(value) else INPUT
        return _constant(value, title_of(event))

    args = list(map(argument, event.args))
    if title_of(event) in ("view", "reshape") and args[1:2] == ["1"]:  # The batch had one row.
        args[1] = ROWS
    name = "" if path else torch.overrides.resolve_name(event.target) or ""
    if name.endswith(".__get__"):  # A property, such as mT.
        name, args = "getattr", [*args, name.split(".")[-2]]
    fields = {
        "function": f"!ref <{path}>" if path else f"!name:{name}",
        "args": f"[{', '.join(args)}]",
        "kwargs": {key: argument(value) for key, value in event.kwargs.items()},
        "method": event.method != "__call__" and event.method,
        "output": link.path and _constant(list(link.path)),
    }
    return "!new:robust_sb.Call", {key: value for key, value in fields.items() if value}


def _stock_layers(link: Link, path: str) -> Iterator[tuple[Any, nn.Module]]:
    module, arguments = link.event.target, (*link.event.args, *link.event.kwargs.values())
    if not path:
        yield "!new:torch.nn.LogSoftmax {dim: -1}", nn.LogSoftmax(-1)
    elif isinstance(module, TransformerASR):
        tag = f"!new:{EncoderWrapper.__module__}.EncoderWrapper"
        yield (tag, {"transformer": f"!ref <{path}>"}), EncoderWrapper(module)
    elif LengthsCapableSequential(module).takes_lengths[0] or not any(map(_is_lengths, arguments)):
        yield f"!ref <{path}>", module


def _is_lengths(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.tolist() == [1]


def _constant(value: object, reader: str = "its searcher") -> str:
    if isinstance(value, list | tuple):
        items = f"[{', '.join(_constant(item, reader) for item in value)}]"
        return items if isinstance(value, list) else f"!new:tuple [{items}]"
    if isinstance(value, slice):
        return f"!new:slice {_constant([value.start, value.stop, value.step], reader)}"
    if isinstance(value, str | int | float | None):
        return (
            f"!!float {value}"
            if isinstance(value, float)
            else json.dumps(value, ensure_ascii=False)
        )
    raise ExportError(
        f"The recipe gives {reader} a {type(value).__name__} besides its input and the lengths, "
        "and a model's folder holds one chain of layers. Put that call, and what leads to its "
        "arguments, into one module of the YAML."
    )
