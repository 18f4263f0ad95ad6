"""The results of the trials, and the ranking of the policies."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from robust_sb.running.compare.metrics import Metric, Score
from robust_sb.swap.policy import Policy

RESAMPLES = 2000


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
