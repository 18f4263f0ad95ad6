"""What a check found, as data, as text, as JSON and as a plot, or why it could not be made."""

import json
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robust_sb.core.diagnosis import printable

JSON_VERSION = 1
_SHOWN = 5
_BAR = 40

# Each kind of finding with its remedy, in the order of the report.
_REMEDIES = {
    "too_short": "",
    "empty_audio": "Remove these rows.",
    "empty_text": "Transcribe or remove them, unless they are meant as silence.",
    "ctc_infeasible": "CTC learns nothing from these. Use larger units or less subsampling.",
    "missing_file": "Correct the paths, or see --data_folder, --replace and --audio-path.",
    "unreadable": "",
    "bad_samples": "Repair or remove these files: one such sample can turn a model to NaN.",
    "sample_rate": "Resample them, or read them with robust_sb.corpus.audio.load_audio.",
    "channels": "Downmix them, or read them with robust_sb.corpus.audio.load_audio.",
    "duration_mismatch": "Correct the durations: sorting and samplers rely on them.",
    "duplicate_id": "Give each utterance its own ID.",
}


class CheckError(Exception):
    """The check could not be made. The message says why, and what to do."""


class ModelError(CheckError):
    """The YAML does not give a model to measure. The data can still be checked."""


class Finding(NamedTuple):
    """One problem. ``id`` is None when it is about the model or a whole file."""

    kind: str
    id: str | None
    message: str
    manifest: str | None = None


class YamlChange(NamedTuple):
    """Replace line number ``line``, which reads ``old``; or, where those are None, add ``new``."""

    line: int | None
    old: str | None
    new: str


@dataclass
class Result:
    """Everything that the report shows. ``durations`` are in seconds.

    ``not_measured`` says why the model's minimum is unknown. ``min_samples`` is then 1.
    """

    hparams: str
    pipeline: list[str]
    sample_rate: int
    min_samples: int = 1
    limiting_layer: str | None = None
    yaml_changes: list[YamlChange] = field(default_factory=list)
    min_samples_after_changes: int = 1
    num_utterances: int = 0
    durations: list[float] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_measured: str | None = None

    @property
    def measured(self) -> bool:
        return bool(self.pipeline)

    @property
    def min_seconds(self) -> float:
        return self.min_samples / self.sample_rate


def as_json(result: Result) -> str:
    """The result as JSON, in ASCII. Minimums are null if the model could not be measured."""
    report = {
        "version": JSON_VERSION,
        "min_samples": result.min_samples,
        "min_seconds": result.min_seconds,
        "sample_rate": result.sample_rate,
        "limiting_layer": result.limiting_layer,
        "pipeline": result.pipeline,
        "num_utterances": result.num_utterances,
        "yaml_changes": [change._asdict() for change in result.yaml_changes],
        "min_samples_after_changes": result.min_samples_after_changes,
        "notes": result.notes,
        "findings": [finding._asdict() for finding in result.findings],
        "measured": result.measured,
    }
    if result.not_measured:
        report.update(min_samples=None, min_seconds=None, min_samples_after_changes=None)
    return json.dumps(report)


def as_text(result: Result) -> str:
    """The report for a terminal, with control characters escaped."""
    sections = [_model(result), _histogram(result), _findings(result), _advice(result)]
    blocks = ["\n".join(map(printable, lines)) for lines in sections]
    return "\n\n".join(filter(None, blocks))


def save_plot(result: Result, path: Path) -> None:
    """Write the histogram as a PNG. Needs matplotlib."""
    from matplotlib.figure import Figure

    edges, counts = _bins(result, 60)
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:red" if edge < result.min_seconds else "tab:blue" for edge in edges[:-1]]
    shown = colours if result.min_samples > 1 else "tab:blue"
    axes.bar(edges[:-1], counts, np.diff(edges), align="edge", color=shown)
    if result.measured:
        axes.axvline(result.min_seconds, color="black", ls="--", label=f"minimum: {_size(result)}")
        axes.legend()
    axes.set(xlabel="Duration (s); the last bar includes all longer ones", ylabel="Utterances")
    figure.savefig(path, format="png", dpi=120)


def _size(result: Result, samples: int | None = None) -> str:
    samples = result.min_samples if samples is None else samples
    if samples == 1:
        return "1 sample"
    return f"{samples} samples ({samples / result.sample_rate:g} s at {result.sample_rate} Hz)"


def _model(result: Result) -> Iterator[str]:
    if not result.measured:
        yield "The model was not measured: this report is about the data alone."
        return
    yield f"Pipeline: {' -> '.join(result.pipeline)}"
    yield f"Minimum:  {_size(result)}"
    if result.limiting_layer:
        yield f"Set by:   {result.limiting_layer}"


def _bins(result: Result, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Round edges, plus one at the minimum. The last bin also takes the long tail."""
    top = max(np.quantile(result.durations or [0], 0.99), result.min_seconds, 0.01)
    power = 10.0 ** math.floor(math.log10(top / count))
    step = next(power * m for m in (1, 2, 5, 10, 20) if power * m * count >= top)
    edges = (np.arange(int(top / step + 1e-9) + 2) * step).round(9)
    if result.min_samples > 1:
        edges = np.union1d(edges, [result.min_seconds])
    return edges, np.histogram(result.durations, [*edges[:-1], np.inf])[0]


def _histogram(result: Result) -> Iterator[str]:
    if not result.durations:
        return
    yield (
        f"Durations of {len(result.durations)} utterances, from {min(result.durations):.3f} to "
        f"{max(result.durations):.3f} s:"
    )
    edges, counts = _bins(result, 16)
    mark = result.min_seconds if result.min_samples > 1 else 0
    for low, high, count in zip(edges, [*edges[1:-1], None], counts, strict=False):
        if result.measured and low == mark:
            yield f"  {f' minimum: {_size(result)} ':-^{_BAR + 26}}"
        span = f"{low:.4g} and up" if high is None else f"{low:.4g} to {high:.4g}"
        yield f"  {span:>16} {count:>8} {'#' * math.ceil(_BAR * count / counts.max())}".rstrip()


def _findings(result: Result) -> Iterator[str]:
    by_kind: dict[str, list[Finding]] = defaultdict(list)
    for finding in result.findings:
        by_kind[finding.kind].append(finding)
    yield f"Findings in {result.num_utterances} utterances: {len(result.findings) or 'none'}"
    for kind in dict.fromkeys(kind for kind in (*_REMEDIES, *by_kind) if kind in by_kind):
        findings = by_kind[kind]
        yield f"  {kind}: {len(findings)}"
        for finding in findings[:_SHOWN]:
            name = "" if finding.id is None else f"{finding.id[:100]}: "
            yield f"    {name}{finding.message}"
        if len(findings) > _SHOWN:
            yield f"    and {len(findings) - _SHOWN} more, which --json lists"
        if _REMEDIES.get(kind):
            yield f"    -> {_REMEDIES[kind]}"
    yield from (f"Note: {note}" for note in result.notes)


def _advice(result: Result) -> Iterator[str]:
    after = result.min_samples_after_changes
    if result.yaml_changes:
        yield f"To lower the minimum to {_size(result, after)}, start the recipe with"
        yield f"  robust-sb run train.py {shlex.quote(result.hparams)}"
        yield f"To keep your command instead, change {result.hparams}:"
    for change in result.yaml_changes:
        yield "  at the end" if change.line is None else f"  line {change.line}"
        if change.old is not None:
            yield f"- {change.old}"
        yield f"+ {change.new}"
    if after > 1:
        seconds = math.ceil(1e4 * after / result.sample_rate) / 1e4
        yield (
            f"robust_sb cannot take this model below {_size(result, after)}. Leave shorter "
            f"utterances out with robust_sb.MinLengthSampler(dataset, {seconds:g})."
        )
