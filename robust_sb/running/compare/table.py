"""A comparison as a table, as JSON and as a plot."""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from robust_sb.core.diagnosis import printable
from robust_sb.running.compare.metrics import Comparison, Trial, name_of
from robust_sb.running.remembering import overridden_in
from robust_sb.swap.policy import Policy

VERSION = 1


def as_json(result: Comparison) -> str:
    """The comparison as JSON. A score covers the utterances that ran, and is null if none did."""
    rows = [
        {
            "policy": trial.policy,
            "batching": trial.batching,
            "score": result.score(trial),
            "changed": result.changed(trial),
            "crashed": trial.crashed,
        }
        for trial in result.trials
    ]
    best = result.ranking()[0]
    found = {"version": VERSION, "metric": result.metric.name, "rows": rows, "best": best}
    return json.dumps(found | {"recorded": name_of(result.recorded, result.policies)})


def as_text(result: Comparison, recipe: Sequence[str]) -> str:
    """The table, then the advice. ``recipe`` is the script and its arguments."""
    head = f"{result.utterances} validation utterances, in batches of {result.batch_size}"
    name = name_of(result.recorded, result.policies)
    trained = f"{result.recorded or 'not recorded'}" + (f" ({name} below)" if name else "")
    lines = [f"Checkpoint: {result.checkpoint}", f"Trained with: {trained}", head]
    lines += ["", *_table(result), "", *_notes(result)]
    return "\n".join(map(printable, [*lines, *_advice(result, recipe)]))


def save_plot(result: Comparison, path: Path) -> None:
    """Write the scores as a PNG of grouped bars. Needs matplotlib."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for place, batching in enumerate(dict.fromkeys(trial.batching for trial in result.trials)):
        trials = [trial for trial in result.trials if trial.batching == batching]
        heights = [_shown_score(result, trial) or 0 for trial in trials]
        places = [index + (place - 1) * 0.27 for index in range(len(trials))]
        bars = axes.bar(places, heights, 0.27, label=batching)
        labels = [f"{t.crashed}\ncrashed" if t.crashed else "" for t in trials]
        axes.bar_label(bars, labels, fontsize=7)
    axes.set_xticks(range(len(result.policies)), list(result.policies))
    axes.set_ylabel(_heading(result), parse_math=False)
    axes.margins(y=0.15)
    axes.legend()
    figure.savefig(path, format="png", dpi=120)


def _shown_score(result: Comparison, trial: Trial) -> float | None:
    """The trial's score, or None after a crash: the utterances that ran are the easier ones."""
    return None if trial.crashed else result.score(trial)


def _heading(result: Comparison) -> str:
    return result.metric.name + (" (%)" if result.metric.is_percent else "")


def _number(result: Comparison, value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}" if result.metric.is_percent else f"{value:.4g}"


def _table(result: Comparison) -> Iterator[str]:
    row, width = "{:<14}{:<10}{:>{width}}{:>9}{:>9}".format, max(len(_heading(result)), 9)
    yield row("policy", "batching", _heading(result), "changed", "crashed", width=width)
    for t in result.trials:
        score = _number(result, _shown_score(result, t))
        yield row(t.policy, t.batching, score, result.changed(t), t.crashed, width=width)


def _notes(result: Comparison) -> Iterator[str]:
    yield "changed: utterances whose result differs from the one alone, under the same policy."
    if causes := {trial.policy: trial.cause for trial in result.trials[::-1] if trial.cause}:
        yield "crashed: utterances whose batch raised an error. Such a row has no score."
        yield from (f"  {policy}: {cause}" for policy, cause in reversed(causes.items()))
    if silence := result.policies.get("silence"):
        yield f"silence: length_aware, with clips extended to {silence.silence:.4g} s."
    else:
        yield "silence was not tried: the batch has no waveform with a name like sig, wav or audio."


def _advice(result: Comparison, recipe: Sequence[str]) -> Iterator[str]:
    best, lead = result.ranking()[0], result.lead()
    yield ""
    yield f"Best batch-independent policy: {best}."
    if lead is not None:
        size, low, high = (_number(result, value + 0.0) for value in lead[1:])
        verdict = "beyond noise" if lead.low > 0 else "within noise"
        yield f"Its lead over {lead.rival} is {size} (95% interval {low} to {high}): {verdict}."
    trials = [trial for trial in result.trials if trial.policy == best]
    if count := max(result.changed(trial) + trial.crashed for trial in trials):
        yield (
            f"Even so, up to {count} utterances changed or crashed. Look for a warning above, or "
            "for a step in the recipe's own code that reads the padding."
        )
    if result.metric.is_percent and (found := result.best_in_batches()):
        before, gain = result.score(found[0]) or 0, found[1]
        effect = "more than doubles" if gain.size > before else "adds to"
        yield (
            f"But {best} {effect} the errors: {before + gain.size:.2f}%, against {before:.2f}% for "
            f"{found[0].policy} in {found[0].batching} batches"
            + ("." if gain.low > 0 else ", which is within noise.")
        )
        if gain.low > 0 and gain.size > before:
            yield "The model relies on its padding. Keep its batches, or train it again under run."
            return
    policy = result.policies[best]
    assert policy is not None
    recorded = overridden_in(recipe).over(result.recorded or Policy())
    yield "  " + shlex.join(["robust-sb", "run", *policy.flags(recorded), *recipe])
