"""Which of a recipe's metrics to report, each utterance's share of it, and the policies' ranks."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from speechbrain import Brain
from speechbrain.utils import metric_stats as stock
from torch import Tensor

from robust_sb.ragged.tensor import plain
from robust_sb.swap.plan import hparams_of
from robust_sb.swap.policy import Policy

TOLERANCE = 1e-3  # Relative. Stock's StatisticsPooling adds noise of up to 1e-4, also in eval mode.
_HIGHER_IS_BETTER = re.compile(r"acc|pesq|bleu|f1|fscore", re.IGNORECASE)
_KEPT_VALUES = 256
RESAMPLES = 2000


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

    def take_scores(self, brain: Brain) -> dict[str, Score]:
        """Each utterance's score by ID, of those that came since the last call."""
        stats = _holders(brain)[str(self.attribute)]
        scores = dict(zip(map(str, stats.ids), _scores(stats), strict=False))
        stats.clear()
        return scores


def choose_metric(brain: Brain, keys: dict[str, str]) -> Metric:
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


def _holders(brain: Brain) -> dict[str, Any]:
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


@dataclass
class Trial:
    """One policy in one batching: the utterances that ran, and the number that did not."""

    policy: str
    batching: str
    scores: dict[str, Score] = field(default_factory=dict)
    crashed: int = 0
    cause: str | None = None


class Lead(NamedTuple):
    """By how much the best policy is better than ``rival``, with a 95% interval."""

    rival: str
    size: float
    low: float
    high: float


def name_of(policy: Policy | None, policies: dict[str, Policy | None]) -> str | None:
    """The name under which ``policy`` is among ``policies``."""

    def key(each: Policy | None) -> object:
        return each and (each.fallback, each.length_aware, each.silence or 0)

    return next((name for name in policies if policy and key(policies[name]) == key(policy)), None)


@dataclass
class Comparison:
    """Every trial of one checkpoint. ``policies`` has None for stock."""

    metric: Metric
    trials: list[Trial]
    policies: dict[str, Policy | None]
    utterances: int
    batch_size: int
    checkpoint: str
    recorded: Policy | None = None

    def score(self, trial: Trial) -> float | None:
        """The metric over the utterances that ran, or None if it has no finite value."""
        score = self.metric.total(list(trial.scores.values()))
        return score if score is not None and math.isfinite(score) else None

    def changed(self, trial: Trial) -> int:
        """How many utterances ran both here and alone under the same policy, and differ."""
        alone = self._alone(trial.policy).scores
        return sum(alone[n].differs_from(s) for n, s in trial.scores.items() if n in alone)

    def ranking(self) -> list[str]:
        """The length-aware policies, best first.

        Crashes rank last. A tie goes to the recorded one, and then to the simpler.
        """

        def cost(name: str) -> tuple[int, float, bool]:
            score = self.score(self._alone(name))
            crashed = sum(trial.crashed for trial in self.trials if trial.policy == name)
            value = math.inf if score is None else round(score * self._sign, 6)
            return crashed, value, name != name_of(self.recorded, self.policies)

        return sorted((name for name, p in self.policies.items() if p and p.length_aware), key=cost)

    def lead(self) -> Lead | None:
        """The first policy's lead over the second, by a paired bootstrap over the utterances."""
        best, *rivals = self.ranking()
        return self._lead(self._alone(best), self._alone(rivals[0])) if rivals else None

    def best_in_batches(self) -> tuple[Trial, Lead] | None:
        """The best trial with stock's arithmetic and its lead, if it beats the first policy."""
        best = self._alone(self.ranking()[0])
        found = (t for t in self.trials if t.policy in ("stock", "zeros") and t.batching != "alone")
        leads = [(t, lead) for t in found if not t.crashed and (lead := self._lead(t, best))]
        return max((p for p in leads if p[1].size > 1e-9), key=lambda p: p[1].size, default=None)

    def _lead(self, trial: Trial, rival: Trial) -> Lead | None:
        ours, theirs = trial.scores, rival.scores
        both = [name for name in ours if name in theirs]
        gains = np.array([self._sign * (theirs[n].amount - ours[n].amount) for n in both])
        weights = np.array([ours[name].weight for name in both])
        if not (weights.any() and np.isfinite(gains).all()):
            return None
        gains, random = gains * (100 if self.metric.is_percent else 1), np.random.default_rng(0)
        draws = (random.integers(len(both), size=len(both)) for _ in range(RESAMPLES))
        leads = [gains[draw].sum() / max(weights[draw].sum(), 1) for draw in draws]
        low, high = np.percentile(leads, [2.5, 97.5])
        return Lead(rival.policy, gains.sum() / weights.sum(), low, high)

    @property
    def _sign(self) -> int:
        return -1 if self.metric.higher_is_better else 1

    def _alone(self, policy: str) -> Trial:
        return next(t for t in self.trials if (t.policy, t.batching) == (policy, "alone"))
