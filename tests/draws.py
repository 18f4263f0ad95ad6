"""Seeded property tests.

Hypothesis is no option: it inspects every loaded module, which sets off SpeechBrain's lazy imports.
"""

import random

import pytest


def draws(count, **choices):
    """Run a test ``count`` times, with each argument drawn from a sequence or by a function."""
    rng = random.Random(0)
    rows = [
        [choice(rng) if callable(choice) else rng.choice(choice) for choice in choices.values()]
        for _ in range(count)
    ]
    return pytest.mark.parametrize(tuple(choices), rows)
