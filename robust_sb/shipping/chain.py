"""Find, in what a recipe did with an utterance, the chain of calls from its audio to its result.

Tensors are matched by their values. So a copy or a cast between two calls is no link, and a branch
that only the loss reads is left out.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from speechbrain.dataio.encoder import CategoricalEncoder
from speechbrain.dataio.preprocess import AudioNormalizer
from speechbrain.decoders.ctc import ctc_greedy_decode
from speechbrain.utils.metric_stats import ErrorRateStats
from torch import Tensor

from robust_sb.audit.comparison import by_path
from robust_sb.core.padding import extend
from robust_sb.running.script import RecipeError
from robust_sb.shipping.watching import SEARCHERS, VOCABULARIES, Event, Trace

# Of the largest value. Stock's StatisticsPooling adds noise of up to 1e-4, also in eval mode.
TOLERANCE = 1e-3


class ExportError(RecipeError):
    """No folder can be made that gives the recipe's results. The message says where they part."""


class Link(NamedTuple):
    """A call that made ``y`` from ``x``. ``path`` leads to ``y`` in its output."""

    event: Event
    x: Tensor
    y: Tensor
    path: tuple[Any, ...]


class Chain(NamedTuple):
    """The calls that the recipe made on one utterance. A classifier has no ``search``."""

    name: str
    wav: Tensor
    rate: int
    links: list[Link]
    search: Event | None
    words: list[str]
    vocabularies: list[Any]


def chain_of(trace: Trace, usual_rate: int) -> Chain:
    """Raises ``ExportError`` unless the trace is a recogniser's or a classifier's."""
    events, waveforms = trace.events, [x for x in _floats(trace.example) if x.dim() == 1]
    targets = {id(event.target): event.target for event in events}.values()
    vocabularies = [target for target in targets if isinstance(target, VOCABULARIES)]
    searches = (i for i, event in enumerate(events) if _is_search(event))
    search: Event | None = None
    words: list[str] = []
    result: Tensor | None
    if (end := max(searches, default=None)) is not None:
        search, words = events[end], _scored_words(events[end:])
        result = next(_floats((search.args, search.kwargs)))
    else:
        sizes = [len(each) for each in vocabularies if isinstance(each, CategoricalEncoder)]
        scores = (y for y in _floats(trace.output) if y.dim() > 1 and y.numel() == y.size(-1))
        result = next((y for y in scores if sizes and y.numel() >= min(sizes)), None)
    if result is None or not waveforms:
        raise ExportError(
            "The recipe's test stage takes no waveform to a CTC decoder or a searcher, or to one "
            "score for each class of a label encoder. Only recognisers and classifiers export."
        )
    links: list[Link] = []
    while (wav := next((w for w in waveforms if _is_batch_of(result, w)), None)) is None:
        end, link = _producer_of(result, events[:end], links[0].event if links else search)
        links, result = [link, *links], link.x
    name = trace.example.get("id") if isinstance(trace.example, dict) else None
    rate = _rate_of(wav, trace.audio, usual_rate)
    return Chain(repr(name or "an utterance"), wav, rate, links, search, words, vocabularies)


def is_close(x: Tensor, wanted: Tensor) -> bool:
    """Whether ``x`` is ``wanted`` but for rounding."""
    scale = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
    return x.shape == wanted.shape and torch.allclose(x.to(wanted), wanted, 0, TOLERANCE * scale)


def title_of(event: Event) -> str:
    return getattr(event.target, "__name__", type(event.target).__name__)


def _floats(value: object) -> Iterator[Tensor]:
    return (x for x in by_path(value, Tensor).values() if x.is_floating_point())


def _is_search(event: Event) -> bool:
    is_decoder = event.target is ctc_greedy_decode or isinstance(event.target, SEARCHERS)
    return is_decoder and next(_floats((event.args, event.kwargs)), None) is not None


def _scored_words(events: list[Event]) -> list[str]:
    for event in events:
        if isinstance(event.target, ErrorRateStats) and event.method == "append":
            spell = event.kwargs.get("ind2lab") or list
            return [str(word) for word in spell(event.kwargs["predict"])[0] if word != ""]
    raise ExportError(
        "The recipe's test stage gives no transcript to an ErrorRateStats, so there is none to "
        "hold the folder's against. Only recognisers and classifiers export."
    )


def _is_equal(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and torch.equal(x.to(y), y)


def _is_batch_of(x: Tensor, wav: Tensor) -> bool:
    """Whether ``x`` is a batch of this one waveform, which a policy may have extended."""
    return x.dim() == 2 and _is_equal(extend(wav[None], 1, x.size(1)), x)


def _producer_of(y: Tensor, events: list[Event], reader: Event | None) -> tuple[int, Link]:
    """The first call that gave ``y``, and its place among the ``events``."""
    for place, event in enumerate(events):
        for path, output in by_path(event.output, Tensor).items():
            if output.is_floating_point() and _is_equal(output, y):
                x = next((x for x in _floats((event.args, event.kwargs)) if x.dim() > 1), None)
                if x is not None and not _is_equal(x, y):
                    return place, Link(event, x, y, path)
    raise ExportError(
        f"The input of {title_of(reader) if reader else 'the loss'} comes neither from the "
        "waveform, nor from a module of the YAML, nor from one of torch's operators. Put the code "
        "that makes it into a module of the YAML."
    )


def _rate_of(wav: Tensor, audio: tuple[Tensor, int] | None, usual: int) -> int:
    """The rate at which the model hears a file: the file's own, unless the pipeline resamples."""
    if audio is None:
        return usual
    samples, own = torch.atleast_2d(audio[0]), audio[1]
    channels = samples if len(samples) <= samples.size(1) else samples.T
    for rate in own, usual:
        for signal in channels.T, *channels:
            if is_close(AudioNormalizer(rate)(signal, own)[: len(wav)], wav):
                return rate
    raise ExportError(
        "The recipe's data pipeline does more to a file than to resample it, cut its end or take "
        "one channel, and a model's folder has no pipeline. Move that step into a module of the "
        "YAML, and call it in compute_forward."
    )
