"""How far a Brain's rows are from themselves alone, with stock's arithmetic and with ours."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from speechbrain import Brain, Stage
from torch.nn import Module

from robust_sb.audit.comparison import Parting, by_path, is_same, pairs
from robust_sb.audit.trial import without_rounding
from robust_sb.check.extremes import three_utterances
from robust_sb.check.preflight import UNLOADABLE, Failure, PreflightError, Split, loader_for
from robust_sb.check.rehearsal import without_checkpoints
from robust_sb.core.diagnosis import brief, describe
from robust_sb.core.muting import muted
from robust_sb.core.ranks import alone
from robust_sb.corpus.loaders import innermost
from robust_sb.ragged.statistics import fill_in_statistics
from robust_sb.swap.plan import walk
from robust_sb.swap.policy import Policy


class _Forwarded(BaseException):
    """Ends a step with the output of ``compute_forward``, before any metric has seen it."""


def gaps(brain: Brain, split: Split, policy: Policy) -> Iterator[str]:
    """The gaps as lines of text. This leaves the Brain length-aware, so no run may follow."""
    stage, examples = split[0], []
    with alone(), without_checkpoints(brain):
        loader = innermost(loader_for(brain, *split))
    for index, name in three_utterances(loader).items():
        try:
            examples.append(loader.dataset[index])
        except Exception as error:
            failure = Failure(stage.name, "mixed", (name,), None, describe(error), UNLOADABLE)
            raise PreflightError([failure]) from error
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


def _gap(brain: Any, stage: Stage, collate: Any, examples: list[Any]) -> str:
    paths: dict[Any, str] = {part: path for path, part in walk(brain) if isinstance(part, Module)}
    for module in paths:
        module.training = False
    fill_in_statistics(paths, brain.device)

    def forward(*args: Any, **kwargs: Any) -> None:
        with without_rounding({"cpu", torch.device(brain.device).type}):
            raise _Forwarded(type(brain).compute_forward(brain, *args, **kwargs))

    def run(rows: list[Any]) -> Any:
        try:
            with patch.dict(vars(brain), compute_forward=forward):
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
    parting = Parting(row, count)
    for rows in [examples[row]], examples:
        with parting.watching(zip(paths, paths, strict=True), is_batch=rows is examples):
            run(rows)
    labels = {module: f"{path} ({type(module).__name__})" for module, path in paths.items()}
    where, before = labels.get(parting.module), labels.get(parting.before)
    place = f"in {where or 'compute_forward'}"
    place += f", before {before}" if before else "" if where else ", after its last module"
    return f"{worst.by_how_much}{share}, first {place}"
