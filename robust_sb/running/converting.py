"""Convert a script's interfaces once built, and its Brains late: recipes adapt them until fit."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

from speechbrain import Brain
from speechbrain.decoders.seq2seq import S2SBaseSearcher
from speechbrain.inference.interfaces import Pretrained
from torch.nn import Module

from robust_sb.core.context import patched
from robust_sb.corpus.loaders import LoaderProxy
from robust_sb.running import remembering, resuming
from robust_sb.running.hooks import BrainHooks, Method, notes_on
from robust_sb.running.script import RecipeError, say
from robust_sb.swap import defaults
from robust_sb.swap.brain import waveform_names
from robust_sb.swap.conversion import FALLBACKS, Robust
from robust_sb.swap.plan import ConversionReport, plan_conversion, walk
from robust_sb.swap.policy import Policy, policy_resolved_by, recorded_with_weights
from robust_sb.swap.registry import REGISTRY, robust_class

SHOWN = 6


class Converter:
    """Applies a policy when a Brain is first fitted, evaluated or run in a script's loop.

    ``flags`` are the command's options, and ``arguments`` the script's own.
    """

    def __init__(self, flags: Policy, arguments: Sequence[str]) -> None:
        self.overrides = remembering.overridden_in(arguments)
        self.flags, self.started = flags.over(self.overrides), time.time()
        self.has_seen_an_interface = False
        self.layer = BrainHooks(
            fit=self._convert_first,
            evaluate=self._convert_first,
            on_fit_start=self._on_fit_start,
            on_evaluate_start=self._on_evaluate_start,
            **{"_fit_train": _require_waveforms} if flags.silence else {},
        )

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Within this, every Brain and every inference interface is converted."""
        with (
            self.layer.installed(),
            policy_resolved_by(self.convert),
            seeing_interfaces(self._convert_interface),
        ):
            yield

    def _convert_interface(self, interface: Pretrained) -> None:
        self.has_seen_an_interface, report = True, plan_conversion(interface)
        policy = self.flags.over(recorded_with_weights(interface) or Policy())
        if not hasattr(robust_class(interface), "_min_samples"):
            policy = replace(policy, silence=None)
        policy.apply(interface, unset=None)
        is_aware = defaults.is_any_on([defaults.choice_of(interface)])
        policy = policy.over(Policy(getattr(interface, "fallback", FALLBACKS[0]), is_aware))
        say(f"Policy of {type(interface).__name__}: {policy}.")
        for line in _summary(interface, report):
            say(line)

    def on_built(self, brain: Brain) -> None:
        """Convert at the first ``compute_forward``, for a script that has a loop of its own."""
        if "compute_forward" not in vars(brain):
            vars(brain).update(BrainHooks(compute_forward=self._convert_once).above(brain))

    def convert(self, brain: Brain) -> Policy:
        """Convert, unless that has been done and no module added since. Returns the policy."""
        if getattr(vars(brain).get("compute_forward"), "func", None) == self._convert_once:
            del brain.compute_forward
        notes, parts = notes_on(brain), [p for _, p in walk(brain) if isinstance(p, Module)]
        is_first = "converted" not in notes
        if not is_first and set(map(id, parts)) <= notes["converted"]:
            return notes["policy"]
        if is_first:
            resuming.verify_checkpoints(brain)  # A damaged checkpoint's record does not count.
            notes["policy"] = remembering.resolve_policy(
                brain, self.flags, always_record=self.overrides != Policy(), started=self.started
            )
        policy: Policy = notes["policy"]
        report = plan_conversion(brain)
        searchers = [p for p in parts if isinstance(p, S2SBaseSearcher) and type(p) in REGISTRY]
        policy.apply(brain)
        if not policy.length_aware:
            for searcher in searchers:  # Stock's step limit, wherever that is above 0.
                searcher.min_step_limit = 1
        notes["converted"] = set(map(id, parts))
        if is_first or report.changed:
            for line in _summary(brain, report):
                say(line)
            if samples := policy.min_samples(brain):
                say(f"Waveforms under {samples} samples are extended with silence.")
        return policy

    def _convert_first(self, stock: Method, brain: Brain, *args: Any, **kwargs: Any) -> Any:
        self.convert(brain)
        return stock(*args, **kwargs)

    def _convert_once(self, own: Method, brain: Brain, *args: Any, **kwargs: Any) -> Any:
        if "converted" not in notes_on(brain):
            self.convert(brain)
        return own(*args, **kwargs)

    def _on_fit_start(self, stock: Method, brain: Brain) -> Any:
        result = self._convert_first(stock, brain)
        # Stock may have wrapped the modules. A wrapper is no reason to convert again.
        notes_on(brain)["converted"] = {id(part) for _, part in walk(brain)}
        return result

    def _on_evaluate_start(self, stock: Method, brain: Brain, *args: Any, **kwargs: Any) -> Any:
        result = self._convert_first(stock, brain, *args, **kwargs)
        if notes_on(brain)["policy"].length_aware:
            brain.step = 0  # Stock counts a checkpoint's steps as test batches with a loss of 0.
        return result


def _summary(model: object, report: ConversionReport) -> Iterator[str]:
    counts = [f"{n} {name}" for name, n in Counter(report.changed.values()).most_common()]
    if counts or not any(isinstance(part, Robust) for _, part in walk(model)):
        yield f"Made robust in {type(model).__name__}: {_some(counts) or 'nothing'}."
    yield from report.advice().splitlines()


def _require_waveforms(
    stock: Method, brain: Brain, train_set: Any, *args: Any, **kwargs: Any
) -> Any:
    def batches() -> Iterator[Any]:
        for batch in train_set:
            if not waveform_names(batch):
                raise RecipeError(
                    "--silence found no padded waveform in the batch with a name like sig, wav or "
                    "audio. Extend short clips in the recipe's audio pipeline instead."
                )
            yield batch

    return stock(LoaderProxy(train_set, batches), *args, **kwargs)


def _some(items: list[str]) -> str:
    rest = f" and {len(items) - SHOWN} more" if len(items) > SHOWN else ""
    return ", ".join(items[:SHOWN]) + rest


@contextmanager
def seeing_interfaces(on_built: Callable[[Any], None]) -> Iterator[None]:
    """Within this, ``on_built`` gets each interface once its last constructor has returned."""
    patches, building = ExitStack(), set()

    def watch(kind: type) -> None:
        if (build := vars(kind).get("__init__")) is None:
            return

        @wraps(build)
        def build_and_report(interface: Pretrained, *args: Any, **kwargs: Any) -> None:
            if id(interface) in building:
                return build(interface, *args, **kwargs)
            building.add(id(interface))
            try:
                build(interface, *args, **kwargs)
            finally:
                building.remove(id(interface))
            return on_built(interface)

        patches.enter_context(patched(kind, __init__=build_and_report))

    def watch_a_new_class(kind: type, **kwargs: Any) -> None:
        super(Pretrained, kind).__init_subclass__(**kwargs)  # type: ignore[misc]
        watch(kind)

    with patches:
        for kind in set(_lineage(Pretrained)):
            watch(kind)
        hook: Any = classmethod(watch_a_new_class)
        patches.enter_context(patched(Pretrained, __init_subclass__=hook))
        yield


def _lineage(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _lineage(child)
