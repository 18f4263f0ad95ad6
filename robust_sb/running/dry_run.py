"""``robust-sb run --dry-run``: each split's worst batches, in place of ``fit`` and ``evaluate``."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import speechbrain as sb
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from robust_sb.check.preflight import PreflightError, Split, rehearse
from robust_sb.core.diagnosis import describe
from robust_sb.running import resuming
from robust_sb.running.bad_audio import screen_of
from robust_sb.running.beneath import Layer
from robust_sb.running.console import say
from robust_sb.running.converting import Converter
from robust_sb.running.gaps import gaps
from robust_sb.running.launch import splits_of_fit
from robust_sb.running.sandbox import Sandbox, sandbox
from robust_sb.running.script import RecipeError, Stop, run_script
from robust_sb.swap.policy import Policy


def dry_run(script: Path, arguments: Sequence[str], flags: Policy) -> None:
    """Run the script up to its first ``evaluate``, on a copy of its output folder.

    After ``fit`` the script believes that it has a trained model. So it is stopped before it runs
    that model, writes outside the copy, starts a program or opens a connection.
    """
    if int(os.environ.get("RANK", "0")):  # The copy is the first process's, which runs alone.
        return
    with patch.dict(os.environ), sandbox(arguments) as box:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)
        run, converter = _DryRun(box), Converter(flags, arguments)
        with (
            resuming.suspended(),
            Layer(fit=run.fit, evaluate=run.evaluate).beneath_all(),
            converter.beneath_all(),
            register_optimizer_step_pre_hook(run.before_a_step),
        ):
            try:
                with run.guards:
                    run_script(script, box.arguments, converter.on_built)
            except Exception as error:
                if not run.tried or run.is_rehearsing:
                    raise
                say(f"With no trained model, the script could not go on: {describe(error)}")
            run.is_rehearsing = True
            if run.audited and run.error is None:
                run.gaps = list(gaps(*run.audited, converter.convert(run.audited[0])))
    if run.error is not None:
        raise run.error
    if not run.tried:
        raise RecipeError(
            f"{script} called neither SpeechBrain's fit nor its evaluate, so no batch was tried."
        )
    say(
        f"Dry run: the shortest and longest batches and utterances ran ({', '.join(run.tried)}). "
        "Nothing was trained."
    )
    for line in run.gaps:
        say(line)
    if box.copy is None:
        say("The script has no output_folder to copy, so whatever those steps wrote has stayed.")
    if "TEST" not in run.tried:
        say("No test split was reached. To try one, add --test_only.")


class _DryRun:
    def __init__(self, box: Sandbox) -> None:
        self.box, self.guards = box, ExitStack()
        self.tried: dict[str, None] = {}
        self.is_rehearsing = False
        self.error: PreflightError | None = None
        self.audited: tuple[sb.Brain, Split] | None = None
        self.gaps: list[str] = []

    def fit(self, stock: Callable[..., Any], brain: sb.Brain, *args: Any, **kwargs: Any) -> Any:
        if self.is_rehearsing:  # Some GAN recipes call it from within an epoch.
            with patch.object(brain, "debug", True):  # Stock then stops after a few batches.
                return stock(*args, **kwargs)
        if not brain.test_only:
            self._rehearse(brain, splits_of_fit(*args, **kwargs))
            self.guards.enter_context(self.box.sealed())
            self.guards.enter_context(register_module_forward_pre_hook(_stop))
        return None

    def evaluate(
        self,
        stock: Callable[..., Any],
        brain: sb.Brain,
        test_set: Any,
        max_key: Any = None,
        min_key: Any = None,
        progressbar: Any = None,
        test_loader_kwargs: Any = None,
    ) -> Any:
        if self.is_rehearsing:
            with patch.object(brain, "debug", True):
                return stock(test_set, max_key, min_key, progressbar, test_loader_kwargs or {})
        self._rehearse(brain, [(sb.Stage.TEST, test_set, test_loader_kwargs)])
        raise Stop

    def before_a_step(self, *_: Any) -> None:
        """Stop the script before an optimiser step of its own, which would be real training."""
        if not self.is_rehearsing:
            raise Stop

    def _rehearse(self, brain: sb.Brain, splits: list[Split]) -> None:
        self.guards.close()
        self.is_rehearsing = True
        try:
            rehearse(brain, splits, screen_of(brain).without_bad_audio, is_last=True)
        except PreflightError as error:
            self.error = error
            raise Stop from None
        self.is_rehearsing = False
        if self.audited is None and splits[-1][0] != sb.Stage.TRAIN:
            self.audited = brain, splits[-1]
        self.tried |= dict.fromkeys(stage.name for stage, _, _ in splits)


def _stop(*_: Any) -> NoReturn:
    raise Stop
