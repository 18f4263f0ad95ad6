"""How far a Brain's rows are from themselves alone, with stock's arithmetic and with ours."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from speechbrain import Brain

from robust_sb.check.extremes import mixed_batch
from robust_sb.check.preflight import Split, loader_for
from robust_sb.check.rehearsal import sandboxed
from robust_sb.core.ranks import alone
from robust_sb.ragged.arguments import Arguments
from robust_sb.ragged.audit import Audit
from robust_sb.swap import validation
from robust_sb.swap.brain import PreparesBatches, mix_in
from robust_sb.swap.policy import Policy


def gaps(brain: Brain, split: Split, policy: Policy) -> Iterator[str]:
    """The gaps as lines of text. This leaves the Brain length-aware, so no run may follow."""
    stage = split[0]
    with alone(), sandboxed(brain):
        batch = mixed_batch(loader_for(brain, *split))
    arguments = Arguments.of_a_brain((batch,), {"stage": stage})
    if arguments is None:
        yield f"No padded batch could be made of {stage.name}, so no gap was measured."
        return
    yield f"In a batch of {len(arguments)} from {stage.name}, a row differs from itself alone:"
    mix_in(brain, PreparesBatches)
    for name, length_aware in ("with SpeechBrain's arithmetic", False), ("length-aware", True):
        replace(policy, length_aware=length_aware, strict=None).apply(brain)
        step = partial(validation.up_to_forward, brain.evaluate_batch)
        yield f"  {name}: {_gap(Audit(step, brain, arguments, of_module=False), brain)}"


def _gap(audit: Audit, brain: Any) -> str:
    finding = audit.run(rows=3)
    if finding.is_random:
        return "not measured, since it draws at random even in eval mode"
    if finding.gap is None:
        return f"not measured, since {finding.obstacle or 'no output has a row for each utterance'}"
    if finding.row is None:
        return f"{finding.by_how_much} of its largest value, which is rounding"
    share = "" if finding.gap == float("inf") else " of its largest value"
    return f"{finding.by_how_much}{share}, first {validation.place_of(audit.parting(), brain)}"
