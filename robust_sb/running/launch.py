"""``robust-sb run``: a recipe's script, with our layers beneath each Brain that it builds."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from speechbrain import Brain

from robust_sb.check.preflight import PreflightError, try_worst_batches
from robust_sb.running import resuming
from robust_sb.running.bad_audio import SCREENING, screen_of
from robust_sb.running.converting import Converter
from robust_sb.running.hooks import BrainHooks, Method, splits_of
from robust_sb.running.script import NoBrainError, run_script, say
from robust_sb.swap.policy import Policy

logger = logging.getLogger(__name__)


def launch(
    script: Path, arguments: Sequence[str], flags: Policy, with_preflight: bool = False
) -> None:
    converter = Converter(flags, arguments)

    def on_built(brain: Brain) -> None:
        resuming.verify_checkpoints(brain)
        converter.on_built(brain)

    with (
        resuming.counting_fits() as fits,
        resuming.RESUMING.installed(),
        SCREENING.installed(),
        BrainHooks(**{"fit": _preflight_first} if with_preflight else {}).installed(),
        converter.installed(),
    ):
        try:
            run_script(script, arguments, on_built)
        except NoBrainError as error:  # It has done its work, as it would under python.
            if not converter.has_seen_an_interface:
                say(str(error))
    if fits and "--debug" not in arguments:
        command = shlex.join(["robust-sb", "export", "--to", "pretrained", str(script), *arguments])
        say(f"To make a recogniser or a classifier into a model that you can ship: {command}")


def _preflight_first(stock: Method, brain: Brain, *args: Any, **kwargs: Any) -> Any:
    if not (brain.test_only or resuming.is_within_an_epoch()):
        try:
            with resuming.suspended():
                try_worst_batches(
                    brain, splits_of("fit", args, kwargs), screen_of(brain).without_bad_audio
                )
        except PreflightError as error:
            if any(failure.is_crash for failure in error.failures):
                raise
            # Stock goes on after a few such batches, so a run that works there must work here.
            logger.warning("preflight: %s", "\n\n".join(map(str, error.failures)))
        else:
            say("Preflight: the shortest and longest batches ran.")
    return stock(*args, **kwargs)
