"""Which of a recipe's metrics to report, and each utterance's share of it."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from speechbrain.utils import metric_stats as stock
from torch import Tensor

from robust_sb.ragged.tensor import plain
from robust_sb.swap.plan import hparams_of

TOLERANCE = 1e-3  # Relative. Stock's StatisticsPooling adds noise of up to 1e-4, also in eval mode.
_HIGHER_IS_BETTER = re.compile(r"acc|pesq|bleu|f1|fscore", re.IGNORECASE)
_KEPT_VALUES = 256


class Score(NamedTuple):
    """One utterance adds ``amount`` to the metric's numerator and ``weight`` to its denominator."""

    amount: float
    weight: float
    output: Any  # Its hypothesis, or numbers that stand for its output.

    def differs_from(self, other: "Score") -> bool:
        """Whether the outputs differ by more than float rounding."""
        if not isinstance(self.output, Tensor):
            return bool(self.output != other.output)
        if self.output.shape != other.output.shape:
            return True
        scale = float(other.output.nan_to_num(0, 0, 0).abs().max()) if other.output.numel() else 0
        return not torch.allclose(self.output, other.output, 0, TOLERANCE * scale, equal_nan=True)


@dataclass(frozen=True)
class Metric:
    """A ``MetricStats`` that the Brain or its hparams hold as ``attribute``, or else the loss."""

    name: str = "loss"
    attribute: str | None = None
    is_percent: bool = False
    higher_is_better: bool = False

    def total(self, scores: list[Score]) -> float | None:
        """The metric over these utterances."""
        weight = sum(score.weight for score in scores)
        amount = sum(score.amount for score in scores)
        return (100 if self.is_percent else 1) * amount / weight if weight else None

    def take_scores(self, brain: Any) -> dict[str, Score]:
        """Each utterance's score by ID, of those that came since the last call."""
        stats = _holders(brain)[str(self.attribute)]
        scores = dict(zip(map(str, stats.ids), _scores(stats), strict=False))
        stats.clear()
        return scores


def choose_metric(brain: Any, keys: dict[str, str]) -> Metric:
    """Of the metrics that a batch has just filled, the one that picks the recipe's checkpoint.

    Failing that, a word error rate comes before other error rates, and those before the rest.
    """
    key = "".join(keys.values()).lower()
    ranked = []
    for attribute, stats in _holders(brain).items():
        if not stats.ids or len(_scores(stats)) != len(stats.ids):
            continue
        name = re.sub(r"_?(metric|stat|computer)s?$", "", attribute) or attribute
        is_key = name.lower() == key
        is_edits = isinstance(stats, stock.ErrorRateStats)
        is_error = (
            is_edits or _is_classification(stats) or "classification_error" in repr(stats.metric)
        )
        if is_edits and not re.fullmatch(r".?.er", name, re.IGNORECASE):
            name = "CER" if stats.split_tokens else "WER"
        name = name.upper() if is_edits else "error rate" if is_error else name
        higher = "max_key" in keys if is_key else bool(_HIGHER_IS_BETTER.search(name))
        rank = is_key, is_edits and not stats.split_tokens, is_error, "loss" not in name
        ranked.append((rank, Metric(name, attribute, is_error, higher and not is_error)))
    return max(ranked, key=lambda pair: pair[0], default=(None, Metric()))[1]


def fingerprint(output: Tensor, shape: torch.Size) -> Tensor:
    """A few values from across the part of a row's output that has ``shape`` when it runs alone."""
    own = plain(output)[tuple(slice(size) for size in shape[: output.dim()])].flatten()
    return own.detach()[:: len(own) // _KEPT_VALUES + 1].float().cpu().clone()


def _holders(brain: Any) -> dict[str, Any]:
    held = (hparams_of(brain) | vars(brain)).items()
    return {name: value for name, value in held if isinstance(value, stock.MetricStats)}


def _is_classification(stats: Any) -> bool:
    return isinstance(stats, stock.ClassificationStats)


def _scores(stats: Any) -> list[Score]:
    """Each utterance's score. Empty for a metric that is no sum over them, such as BLEU."""
    if isinstance(stats, stock.ErrorRateStats):
        return [Score(s["num_edits"], s["num_ref_tokens"], s["hyp_tokens"]) for s in stats.scores]
    if _is_classification(stats):
        pairs = zip(stats.predictions, stats.targets, strict=True)
        return [Score(float(found != wanted), 1, found) for found, wanted in pairs]
    if type(stats).summarize is not stock.MetricStats.summarize:
        return []
    values = [plain(torch.as_tensor(score)).float().cpu() for score in stats.scores]
    return [Score(float(value.mean()), 1, value) for value in values]
