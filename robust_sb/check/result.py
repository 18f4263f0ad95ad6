"""What a check found, or why it could not be made."""

from dataclasses import dataclass, field
from typing import NamedTuple

KINDS = (
    "too_short",
    "empty_audio",
    "empty_text",
    "ctc_infeasible",
    "missing_file",
    "unreadable",
    "bad_samples",
    "sample_rate",
    "channels",
    "duration_mismatch",
    "duplicate_id",
    "stock_loader",
    "model",
)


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
