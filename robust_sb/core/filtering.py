"""What both samplers share: declared lengths, the filter, its report, and the state to resume."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from speechbrain.utils.checkpoints import mark_as_loader, mark_as_saver, register_checkpoint_hooks
from torch.utils.data import Subset

logger = logging.getLogger(__name__)

STATE_VERSION = 1


def manifest_entries(dataset: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Each item's ID and manifest entry, by index, without running the dataset's pipeline."""
    if isinstance(dataset, Subset):
        ids, records = manifest_entries(dataset.dataset)
        return [ids[i] for i in dataset.indices], [records[i] for i in dataset.indices]
    if not hasattr(dataset, "data_ids"):
        raise TypeError(
            "Lengths are read from a manifest, so the dataset must be a DynamicItemDataset or a "
            f"view of one, not {type(dataset).__name__}. For other datasets, use "
            "DynamicBatchSampler with lengths_list."
        )
    return list(dataset.data_ids), [dataset.data[name] for name in dataset.data_ids]


def read_lengths(
    ids: Sequence[Any], records: Sequence[Any], length_of: Callable[[Any], Any]
) -> np.ndarray:
    """Each record's length. A bad one raises a ``ValueError`` that names the utterance."""
    lengths = []
    for name, record in zip(ids, records, strict=True):
        try:
            value = length_of(record)
        except KeyError as error:
            raise ValueError(
                f"Utterance {name!r} has no length under {error}; its columns are {list(record)}. "
                "Add it to the manifest, or name the column that holds the length."
            ) from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"length_func failed on utterance {name!r}: {error}") from error
        length = as_number(value)
        if not 0 <= length < math.inf:
            raise ValueError(
                f"Utterance {name!r} has the length {value!r}, which is not a number from 0 up. "
                "Correct it in the manifest; `robust-sb check` gives the real durations."
            )
        lengths.append(length)
    return np.array(lengths, dtype=np.float64)


def as_number(value: Any) -> float:
    """``value`` as a float, or NaN if it is no number."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def unit_of(records: Sequence[Any], lengths: np.ndarray) -> str:
    """``"s"`` if ``lengths`` are the manifest's durations, else empty."""
    if not records:
        return ""
    longest = int(lengths.argmax())
    return "s" if as_number(records[longest].get("duration")) == lengths[longest] else ""


@dataclass(frozen=True)
class FilterReport:
    """What a sampler left out. It prints as the line that the sampler logs.

    Attributes
    ----------
    min_length : float
        The threshold.
    num_total : int
        The number of utterances before filtering.
    total_length, dropped_length : float
        The summed lengths of all utterances and of the dropped ones.
    unit : str
        ``"s"`` when the lengths are the manifest's durations, else empty.
    dropped_ids : list
        The IDs that were left out, in the dataset's order.
    """

    min_length: float
    num_total: int
    total_length: float
    dropped_length: float
    unit: str
    dropped_ids: list[Any] = field(repr=False)

    @property
    def num_dropped(self) -> int:
        return len(self.dropped_ids)

    @property
    def num_kept(self) -> int:
        return self.num_total - self.num_dropped

    def __str__(self) -> str:
        unit = f" {self.unit}".rstrip()
        share = self.dropped_length / self.total_length if self.total_length else 0.0
        return (
            f"Dropped {self.num_dropped} of {self.num_total} utterances "
            f"({self.num_dropped / self.num_total:.1%}) shorter than {self.min_length:g}{unit}: "
            f"{self.dropped_length:.2f} of {self.total_length:.2f}{unit} ({share:.1%})."
        )


@register_checkpoint_hooks
class Filtering:
    """The filter, the epoch and the saved state, which both samplers share."""

    _seed: int
    _epoch: int
    _epoch_is_given = False
    _epoch_is_over = False

    def _filter(
        self, ids: Sequence[Any], lengths: np.ndarray, min_length: float, unit: str
    ) -> None:
        threshold = as_number(min_length)
        if not 0 <= threshold < math.inf:
            raise ValueError(f"min_length must be a number from 0 up, not {min_length!r}.")
        if len(ids) == 0:
            raise ValueError("The dataset is empty, so there is nothing to sample.")
        keep = lengths >= threshold
        if not keep.any():
            longest = int(lengths.argmax())
            raise ValueError(
                f"min_length={threshold:.10g} drops all {len(ids)} utterances: the longest, "
                f"{ids[longest]!r}, has length {lengths[longest]:.10g}. Give min_length in the "
                "manifest's unit; a duration is in seconds, not samples."
            )
        self._ids, self._lengths, self._kept = ids, lengths, np.flatnonzero(keep)
        self.report = FilterReport(
            min_length=threshold,
            num_total=len(ids),
            total_length=float(lengths.sum()),
            dropped_length=float(lengths[~keep].sum()),
            unit=unit,
            dropped_ids=[ids[i] for i in np.flatnonzero(~keep).tolist()],
        )
        level = logging.WARNING if self.report.dropped_ids else logging.DEBUG
        logger.log(level, "%s: %s", type(self).__name__, self.report)

    def _settings(self) -> dict[str, Any]:
        """Everything besides the data, the threshold and the epoch that decides the order."""
        raise NotImplementedError

    def _items(self) -> Sequence[Any]:
        raise NotImplementedError

    def _go_to(self, epoch: int) -> None:
        self._epoch, self._epoch_is_over = epoch, False

    def __iter__(self) -> Iterator[Any]:
        # The epoch moves on when the next pass starts: loader workers finish a pass early, and a
        # checkpoint written then still belongs to this epoch.
        if self._epoch_is_over:
            self._go_to(self._epoch + 1)
        yield from self._items()
        self._epoch_is_over = not self._epoch_is_given

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. Until this is first called, the sampler counts its own passes."""
        self._epoch_is_given = True
        self._go_to(int(epoch))

    @cached_property
    def _fingerprint(self) -> str:
        ids = json.dumps([str(name) for name in self._ids])
        return hashlib.sha256(ids.encode() + self._lengths.astype("<f8").tobytes()).hexdigest()

    def state_dict(self) -> dict[str, Any]:
        """The epoch and what its order depends on. The data loader saves the position in it."""
        return {
            "version": STATE_VERSION,
            "min_length": self.report.min_length,
            "num_items": self.report.num_total,
            "manifest": self._fingerprint,
            "settings": self._settings(),
            "epoch": self._epoch,
            "epoch_is_over": self._epoch_is_over,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Return to a saved epoch, or raise ``ValueError`` if it would hold other batches."""
        reason = self._mismatch(state)
        if reason:
            raise ValueError(
                f"{type(self).__name__} cannot resume: {reason}. Go back to what the run started "
                "with, or start a new run in another output folder."
            )
        self._go_to(state["epoch"])
        self._epoch_is_over = state["epoch_is_over"] and not self._epoch_is_given

    def _mismatch(self, saved: Mapping[str, Any]) -> str | None:
        now = self.state_dict()
        if saved.get("version") != STATE_VERSION:
            return f"its state has format version {saved.get('version')!r}, not {STATE_VERSION}"
        if missing := sorted(now.keys() - saved.keys()):
            return f"its state lacks {', '.join(missing)}"
        if saved["min_length"] != now["min_length"]:
            return f"the threshold min_length was {saved['min_length']} and is {now['min_length']}"
        if saved["manifest"] != now["manifest"]:
            return (
                "the manifest's IDs, lengths or order have changed "
                f"({saved['num_items']} utterances then, {now['num_items']} now)"
            )
        for name, value in now["settings"].items():
            if saved["settings"].get(name) != value:
                return f"{name} was {saved['settings'].get(name)} and is {value}"
        return None

    @mark_as_saver
    def _save(self, path: Path) -> None:
        Path(path).write_text(json.dumps(self.state_dict()), encoding="utf-8")

    @mark_as_loader
    def _recover(self, path: Path, end_of_epoch: bool = True) -> None:
        try:
            state = dict(json.loads(Path(path).read_text(encoding="utf-8")))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{path} is not a whole sampler state. Resume from an earlier checkpoint."
            ) from error
        if end_of_epoch:  # No position has to be kept, so batch sizes and the seed may change.
            state["settings"] = self._settings()
        else:
            state["epoch_is_over"] = False
        self.load_state_dict(state)
