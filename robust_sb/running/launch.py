"""``robust-sb run``: a recipe's script, in which each Brain is converted, tried and resumable."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from speechbrain.utils.distributed import if_main_process
from torch.nn import Module

from robust_sb.check.preflight import PreflightError, preflight
from robust_sb.running.policy import Policy
from robust_sb.running.resuming import ResumableMixin
from robust_sb.running.script import RecipeError, Stop, run_script
from robust_sb.swap.batches import waveform_names
from robust_sb.swap.plan import BY_ROW, ConversionReport, plan_conversion, walk

logger = logging.getLogger(__name__)

SHOWN = 6


def launch(
    script: Path,
    arguments: Sequence[str],
    policy: Policy,
    dry_run: bool = False,
    with_preflight: bool = True,
) -> None:
    """Run the script to its end, or with ``dry_run`` to the end of the first preflight."""
    settings = {"_policy": policy, "_dry_run": dry_run, "_with_preflight": with_preflight}
    was_stopped = run_script(script, arguments, type("Launched", (Launched,), settings))
    if dry_run and not was_stopped:
        raise RecipeError(f"{script} called neither fit nor evaluate, so no batch was tried.")


class Launched(ResumableMixin):
    """Converts the Brain as late as it can: recipes load, adapt and replace modules until then."""

    _policy: ClassVar[Policy]
    _dry_run: ClassVar[bool]
    _with_preflight: ClassVar[bool]
    _converted: set[int] | None = None

    @property
    def _tells_epoch(self) -> bool:  # type: ignore[override]
        """The batches keep the order that they have without us."""
        own = [kind for kind in type(self).__mro__ if not issubclass(kind, Launched)]
        return any(ResumableMixin in kind.__bases__ for kind in own)

    def fit(  # type: ignore[override]
        self,
        epoch_counter: Any,
        train_set: Any,
        valid_set: Any = None,
        progressbar: bool | None = None,
        train_loader_kwargs: dict[str, Any] | None = None,
        valid_loader_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """As the recipe's, after preflight."""
        options = train_loader_kwargs, valid_loader_kwargs
        if not (self.test_only or self._fits_running):
            self._convert()
            self._preflight(train_set, valid_set, None, *options)
        super().fit(epoch_counter, train_set, valid_set, progressbar, *options)

    def evaluate(self, test_set: Any, *args: Any, **kwargs: Any) -> Any:
        """As the recipe's. Only a dry run has a use for preflight so late."""
        self._convert()
        if self._dry_run:
            options = args[3] if len(args) > 3 else kwargs.get("test_loader_kwargs")
            self._preflight(test_set=test_set, test_loader_kwargs=options)
        return super().evaluate(test_set, *args, **kwargs)

    def compute_forward(self, *args: Any, **kwargs: Any) -> Any:
        """As the recipe's, also for one that runs a loop of its own."""
        if self._converted is None:
            self._convert()
            return self.compute_forward(*args, **kwargs)
        return super().compute_forward(*args, **kwargs)

    def _batches(self, loader: Any, stage: Any) -> Iterator[Any]:
        for batch in super()._batches(loader, stage):
            if self._policy.silence and not waveform_names(batch):
                raise RecipeError(
                    "--silence found no padded waveform in the batch with a name like sig, wav or "
                    "audio. Extend short clips in the recipe's audio pipeline instead."
                )
            yield batch

    def _convert(self) -> None:
        """Convert, unless that has been done and no module has been added since."""
        parts = {id(part) for _, part in walk(self) if isinstance(part, Module)}
        if self._converted is not None and parts <= self._converted:
            return
        report, is_first = plan_conversion(self), self._converted is None
        self._policy.apply(self)
        self._converted = parts
        if is_first or report.changed:
            for line in self._summary(report):
                _say(line)

    def on_fit_start(self) -> None:
        """As the recipe's. The wrappers that this puts round the modules are no news."""
        super().on_fit_start()
        self._converted = {id(part) for _, part in walk(self)}

    def _summary(self, report: ConversionReport) -> Iterator[str]:
        counts = [f"{n} {name}" for name, n in Counter(report.changed.values()).most_common()]
        yield f"Made robust in {type(self).__name__}: {_some(counts) or 'nothing'}."
        if names := [f"{path} ({name})" for path, name in report.unrecognised.items()]:
            yield f"Not recognised, so these may fail on short input: {_some(names)}."
        if self._policy.length_aware:
            yield "Length-aware: each batch carries its lengths through the model."
            by_row = [path for path, way in report.runs.items() if way == BY_ROW]
            if outer := [path for path in by_row if path.rpartition(".")[0] not in by_row]:
                yield f"If they get a padded batch, these run row by row: {_some(outer)}."
        if self._policy.silence:
            yield f"Waveforms under {self._min_samples} samples are extended with silence."
        if self.checkpointer is not None and not (self.test_only or self._dry_run):
            yield "A checkpoint is saved before each validation."

    def _preflight(self, *splits: Any, **named: Any) -> None:
        if not self._with_preflight:
            return
        try:
            preflight(self, *splits, **named)
        except PreflightError as error:
            if self._dry_run or any(failure.is_crash for failure in error.failures):
                raise
            # Stock goes on after a few such batches, so a run that works there must work here.
            logger.warning("preflight: %s", "\n\n".join(map(str, error.failures)))
        if self._dry_run:
            _say("Dry run: the shortest and longest batches ran. Nothing was trained.")
            raise Stop


def _some(items: list[str]) -> str:
    rest = f" and {len(items) - SHOWN} more" if len(items) > SHOWN else ""
    return ", ".join(items[:SHOWN]) + rest


def _say(message: str) -> None:
    """Print, whether or not the recipe has set up logging. Its log file gets a copy."""
    if if_main_process():
        print(f"robust-sb: {message}", file=sys.stderr, flush=True)
        logger.debug("%s", message)
