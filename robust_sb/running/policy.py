"""How a recipe's short clips are padded: the settings that ``run`` takes and ``compare`` tries."""

from dataclasses import dataclass
from typing import Any

from speechbrain import Brain

from robust_sb.check.pipeline import USUAL_RATE
from robust_sb.swap.brain import PreparesBatches, mix_in
from robust_sb.swap.conversion import apply_options
from robust_sb.swap.plan import hparams_of, walk


@dataclass(frozen=True)
class Policy:
    """What is None stays as the recipe's YAML has it. ``silence`` is in seconds."""

    fallback: str | None = None
    length_aware: bool | None = None
    silence: float | None = None
    strict: bool | None = None

    def apply(self, brain: Any) -> None:
        """Convert ``brain``, and have its short waveforms extended."""
        options = {
            "fallback": self.fallback,
            "length_aware": self.length_aware,
            "strict": self.strict,
        }
        apply_options(brain, {name: value for name, value in options.items() if value is not None})
        if self.silence:
            mix_in(brain, PreparesBatches)
        if isinstance(brain, PreparesBatches):
            brain._robust_sb_min_samples = self.min_samples(brain)

    def min_samples(self, brain: Brain) -> int:
        """``silence`` at the Brain's sample rate."""
        return round((self.silence or 0) * sample_rate(brain))

    def flags(self) -> list[str]:
        """The options of ``robust-sb run`` that ask for it."""
        flags = ["--length-aware"] if self.length_aware else []
        flags += ["--fallback", self.fallback] if self.fallback not in (None, "zeros") else []  # type: ignore[list-item]
        return flags + (["--silence", f"{self.silence:.8g}"] if self.silence else [])


def sample_rate(brain: Brain) -> float:
    """The rate that the YAML or the feature extractor names, or else SpeechBrain's usual one."""
    names = ("sample_rate", "sampling_rate")
    rates = [rate for key, rate in hparams_of(brain).items() if key.lower() in names]
    rates += [getattr(part, "sample_rate", None) for _, part in walk(brain)]
    return next((rate for rate in rates if isinstance(rate, int | float)), USUAL_RATE)
