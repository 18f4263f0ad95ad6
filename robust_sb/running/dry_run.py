"""``robust-sb run --dry-run``: each split's worst batches, in place of ``fit`` and ``evaluate``."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from speechbrain import Brain, Stage
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from robust_sb.audit.comparison import by_path, is_same, pairs
from robust_sb.audit.divergence import Divergence
from robust_sb.audit.trial import without_rounding
from robust_sb.check import preflight
from robust_sb.check.extremes import three_utterances
from robust_sb.core.context import muted, patched
from robust_sb.core.diagnosis import brief, describe
from robust_sb.core.ranks import without_collectives
from robust_sb.corpus.loaders import innermost
from robust_sb.running import resuming
from robust_sb.running.bad_audio import screen_of
from robust_sb.running.converting import Converter
from robust_sb.running.hooks import BrainHooks, Method, splits_of
from robust_sb.running.sandbox import Sandbox, sandbox
from robust_sb.running.script import RecipeError, Stop, run_script, say, stop
from robust_sb.swap.plan import walk
from robust_sb.swap.policy import Policy
from robust_sb.swap.statistics import fill_in_statistics


def dry_run(script: Path, arguments: Sequence[str], flags: Policy) -> None:
    """Run the script up to its first ``evaluate``, on a copy of its output folder.

    After ``fit`` the script believes that it has a trained model. So it is stopped before it runs
    that model, writes outside the copy, starts a program or opens a connection.
    """
    if int(os.environ.get("RANK", "0")):  # The copy is the first process's, which runs alone.
        return
    with ExitStack() as stack:
        for name in {"RANK", "LOCAL_RANK", "WORLD_SIZE"} & os.environ.keys():
            stack.callback(os.environ.__setitem__, name, os.environ.pop(name))
        box = stack.enter_context(sandbox(arguments))
        run, converter = _DryRun(box), Converter(flags, arguments)
        with (
            resuming.suspended(),
            BrainHooks(**{m: partial(run.instead_of, m) for m in ("fit", "evaluate")}).installed(),
            converter.installed(),
            register_optimizer_step_pre_hook(run.before_a_step),
        ):
            try:
                with run.guards:
                    run_script(script, box.arguments, converter.on_built)
            except Exception as error:
                if not run.tried or run.is_trying_batches:
                    raise
                say(f"With no trained model, the script could not go on: {describe(error)}")
            run.is_trying_batches = True
            if run.audited and run.error is None:
                run.gaps = list(gaps(*run.audited, converter.convert(run.audited[0])))
    if run.error is not None:
        raise run.error
    if not run.tried:
        raise RecipeError(
            f"{script} called neither SpeechBrain's fit nor its evaluate, so no batch was tried."
        )
    say(
        f"Dry run: the shortest and longest batches and utterances ran ({', '.join(run.tried)}). "
        "Nothing was trained."
    )
    for line in run.gaps:
        say(line)
    if box.copy is None:
        say("The script has no output_folder to copy, so whatever those steps wrote has stayed.")
    if "TEST" not in run.tried:
        say("No test split was reached. To try one, add --test_only.")


class _DryRun:
    def __init__(self, box: Sandbox) -> None:
        self.box, self.guards = box, ExitStack()
        self.tried: dict[str, None] = {}
        self.is_trying_batches = False
        self.error: preflight.PreflightError | None = None
        self.audited: tuple[Brain, preflight.Split] | None = None
        self.gaps: list[str] = []

    def instead_of(
        self, method: str, stock: Method, brain: Brain, *args: Any, **kwargs: Any
    ) -> Any:
        """The hook for ``fit`` and ``evaluate``."""
        if self.is_trying_batches:  # Some GAN recipes call them from within an epoch.
            with patched(brain, debug=True):  # Stock then stops after a few batches.
                return stock(*args, **kwargs)
        if method == "evaluate" or not brain.test_only:
            self._try_splits(brain, splits_of(method, args, kwargs))
            if method == "evaluate":
                raise Stop
            self.guards.enter_context(self.box.sealed())
            self.guards.enter_context(register_module_forward_pre_hook(stop))
        return None

    def before_a_step(self, *_: Any) -> None:
        """Stop the script before an optimiser step of its own, which would be real training."""
        if not self.is_trying_batches:
            raise Stop

    def _try_splits(self, brain: Brain, splits: list[preflight.Split]) -> None:
        self.guards.close()
        self.is_trying_batches = True
        try:
            preflight.try_worst_batches(
                brain, splits, screen_of(brain).without_bad_audio, is_last=True
            )
        except preflight.PreflightError as error:
            self.error = error
            raise Stop from None
        self.is_trying_batches = False
        if self.audited is None and splits[-1][0] != Stage.TRAIN:
            self.audited = brain, splits[-1]
        self.tried |= dict.fromkeys(stage.name for stage, _, _ in splits)


class _Forwarded(BaseException):
    """Ends a step with the output of ``compute_forward``, before any metric has seen it."""


def gaps(brain: Brain, split: preflight.Split, policy: Policy) -> Iterator[str]:
    """Report how far a row is from itself alone. It leaves the Brain length-aware."""
    stage, examples = split[0], []
    with without_collectives(), preflight.without_checkpoints(brain):
        loader = innermost(preflight.loader_for(brain, *split))
    for index, name in three_utterances(loader).items():
        try:
            examples.append(loader.dataset[index])
        except Exception as error:
            failure = preflight.Failure(
                stage.name, "mixed", (name,), None, describe(error), preflight.UNLOADABLE
            )
            raise preflight.PreflightError([failure]) from error
    if len(examples) < 2:
        yield f"No batch of several rows could be made of {stage.name}, so no gap was measured."
        return
    yield f"In a batch of {len(examples)} from {stage.name}, a row differs from itself alone:"
    for name, length_aware in ("with SpeechBrain's arithmetic", False), ("length-aware", True):
        replace(policy, length_aware=length_aware, strict=None).apply(brain)
        try:
            with muted(), torch.no_grad():
                gap = _gap(brain, stage, loader.collate_fn, examples)
        except Exception as error:
            gap = f"not measured, since it raised {brief(error)}"
        yield f"  {name}: {gap}"


def _gap(brain: Brain, stage: Stage, collate: Any, examples: list[Any]) -> str:
    paths: dict[Any, str] = {part: path for path, part in walk(brain) if isinstance(part, Module)}
    for module in paths:
        module.training = False
    fill_in_statistics(paths, brain.device)

    def forward(own: Method, _: Brain, *args: Any, **kwargs: Any) -> None:
        with without_rounding({"cpu", torch.device(brain.device).type}):
            raise _Forwarded(own(*args, **kwargs))

    def run(rows: list[Any]) -> Any:
        try:
            with patched(brain, **BrainHooks(compute_forward=forward).above(brain)):
                brain.evaluate_batch(collate(copy.deepcopy(rows)), stage=stage)
        except _Forwarded as stop:
            return stop.args[0]
        raise RuntimeError("evaluate_batch does not call compute_forward")

    batch, count = run(examples), len(examples)
    again = by_path(run(examples))
    if not all(is_same(y, again.get(path)) for path, y in by_path(batch).items()):
        return "not measured, since it draws at random even in eval mode"
    found = [
        (p, row) for row in range(count) for p in pairs(batch, run([examples[row]]), row, count)
    ]
    found = [(pair, row) for pair, row in found if not pair.is_relative_lengths]
    if not found:
        return "not measured, since no output has a row for each utterance"
    worst, row = max(found, key=lambda each: each[0].gap)
    share = " of its largest value" * (worst.own is not None)
    if worst.is_close:
        return f"{worst.by_how_much}{share}, which is rounding"
    divergence = Divergence(row, count)
    for rows in [examples[row]], examples:
        with divergence.watching(zip(paths, paths, strict=True), is_batch=rows is examples):
            run(rows)
    labels = {module: f"{path} ({type(module).__name__})" for module, path in paths.items()}
    where, before = labels.get(divergence.module), labels.get(divergence.before)
    place = f"in {where or 'compute_forward'}"
    place += f", before {before}" if before else "" if where else ", after its last module"
    return f"{worst.by_how_much}{share}, first {place}"
