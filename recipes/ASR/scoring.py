"""Word error rates in which an empty transcript counts too."""

from collections.abc import Mapping, Sequence

from speechbrain.utils.metric_stats import ErrorRateStats


def score(
    results: Mapping[str, Sequence[str]], stats: ErrorRateStats | None = None
) -> ErrorRateStats:
    """Align each ID's reference and hypothesis, and add them to ``stats`` if that is given."""
    stats = ErrorRateStats() if stats is None else stats
    for name, (reference, hypothesis) in results.items():
        words = hypothesis.split()
        stats.append([name], [words], [reference.split() or ["-"]])
        if not reference:
            # Early versions of SpeechBrain need a reference word. Take the stand-in out again.
            stats.scores[-1].update(
                ref_tokens=[],
                num_ref_tokens=0,
                alignment=[("I", None, index) for index in range(len(words))],
                num_edits=len(words),
                insertions=len(words),
                deletions=0,
                substitutions=0,
                WER=100.0 * len(words),
            )
    return stats
