"""Record the calls that a recipe's own code makes on one utterance of its test stage."""

import inspect
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from sentencepiece import SentencePieceProcessor
from speechbrain import Brain, Stage
from speechbrain.dataio.encoder import CategoricalEncoder
from speechbrain.decoders.ctc import CTCBaseSearcher, ctc_greedy_decode
from speechbrain.decoders.seq2seq import S2SBaseSearcher
from speechbrain.decoders.transducer import TransducerBeamSearcher
from speechbrain.utils.metric_stats import ErrorRateStats
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robust_sb.audit.trial import without_rounding
from robust_sb.compat.torch_internals import tree_map
from robust_sb.core.context import patched
from robust_sb.core.diagnosis import describe
from robust_sb.ragged.tensor import plain
from robust_sb.running.hooks import BrainHooks, Method
from robust_sb.running.script import RecipeError

SEARCHERS = (S2SBaseSearcher, TransducerBeamSearcher, CTCBaseSearcher)
VOCABULARIES = (SentencePieceProcessor, CategoricalEncoder)


class Event(NamedTuple):
    """One call of a function, or of an object's ``method``, with copies of its tensors."""

    target: Any
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None


class Trace(NamedTuple):
    """What the recipe did with one utterance.

    ``audio`` is the samples of the file that its pipeline read, with their rate. ``output`` is that
    of ``compute_forward``.
    """

    example: Any
    audio: tuple[Tensor, int] | None
    events: list[Event]
    output: Any


def trace(brain: Brain, loader: Any, index: int, known: Container[int]) -> Trace:
    """Load an utterance and test on it, in fp32. ``known`` holds the IDs of the YAML's modules."""
    watcher, outputs = _Watcher(known), []

    def in_fp32(own: Method, _: Brain, *args: Any, **kwargs: Any) -> Any:
        with without_rounding({"cpu", torch.device(brain.device).type}):
            output = own(*args, **kwargs)
        outputs.append(_copied(output))
        return output

    with _profiling(watcher.on_loading):
        example = loader.dataset[index]
    batch = loader.collate_fn([_copied(example)])
    hooks = BrainHooks(compute_forward=in_fp32).above(brain)
    with patched(brain, **hooks), torch.no_grad(), watcher, _profiling(watcher.on_testing):
        try:
            brain.evaluate_batch(batch, stage=Stage.TEST)
        except Exception as error:
            raise RecipeError(f"The recipe's own test stage fails. {describe(error)}") from error
    return Trace(example, watcher.audio, watcher.events, outputs[:1])


class _Watcher(TorchFunctionMode):
    """Notes the outermost calls only.

    Python's profiler shows each method of a module and each decoder, however the recipe got hold of
    it. The mode shows torch's operators between them.
    """

    def __init__(self, known: Container[int]) -> None:
        super().__init__()
        self.known = known
        self.events: list[Event] = []
        self.audio: tuple[Tensor, int] | None = None
        self.inside: object = None  # The frame or the operator that is being noted.

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self.inside:
            return func(*args, **kwargs or {})
        self._begin(func, Event(func, "__call__", args, kwargs or {}))
        try:
            output = func(*args, **kwargs or {})
            self._note(output)
            return output
        finally:
            self.inside = None

    def on_loading(self, frame: FrameType, kind: str, value: object) -> None:
        match kind, value:
            # torchaudio, soundfile, librosa and SpeechBrain all return a file in this form.
            case "return", tuple((Tensor() | np.ndarray() as samples, int(rate))) if rate >= 1000:
                self.audio = torch.as_tensor(samples).float().clone(), rate
            case "call", _ if isinstance(owner := frame.f_locals.get("self"), VOCABULARIES):
                self.events.append(Event(owner, frame.f_code.co_name, (), {}))

    def on_testing(self, frame: FrameType, kind: str, value: object) -> None:
        if kind == "return" and frame is self.inside:
            self._note(value)
            self.inside = None
        elif kind == "call" and not self.inside:
            owner, code = frame.f_locals.get("self"), frame.f_code
            if code is ctc_greedy_decode.__code__:
                self._begin(frame, Event(ctc_greedy_decode, "__call__", *_arguments(frame)))
            elif id(owner) in self.known or isinstance(
                owner, (*SEARCHERS, *VOCABULARIES, ErrorRateStats)
            ):
                is_call = code is torch.nn.Module.__call__.__code__
                method = "__call__" if is_call else code.co_name
                self._begin(frame, Event(owner, method, *_arguments(frame)))

    def _begin(self, inside: object, event: Event) -> None:
        self.inside = inside
        self.events.append(event._replace(args=_copied(event.args), kwargs=_copied(event.kwargs)))

    def _note(self, output: object) -> None:
        self.events[-1] = self.events[-1]._replace(output=_copied(output))


def _arguments(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    named = {name: values[name] for name in names if name != "self"}
    return values.get(rest or "", ()), named | values.get(keywords or "", {})


def _copied(value: object) -> Any:
    return tree_map(lambda x: plain(x).detach().clone() if isinstance(x, Tensor) else x, value)


@contextmanager
def _profiling(callback: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(callback)
    try:
        yield
    finally:
        sys.setprofile(before)
