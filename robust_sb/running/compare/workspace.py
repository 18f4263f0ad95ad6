"""Run a recipe up to its ``fit`` on a copy of its output folder, and load its checkpoint."""

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import speechbrain as sb
from speechbrain.utils.checkpoints import PARAMFILE_EXT

from robust_sb.check.preflight import loader_for, search_in_every_epoch, without_checkpoints
from robust_sb.corpus.loaders import innermost
from robust_sb.running.beneath import splits_of
from robust_sb.running.remembering import recorded_for
from robust_sb.running.sandbox import sandbox
from robust_sb.running.script import RecipeError, Stop, run_script, stop
from robust_sb.swap.policy import Policy, settled_by

T = TypeVar("T")


def with_trained_brain(
    script: Path, arguments: Sequence[str], work: Callable[[Any, Any, dict[str, str]], T]
) -> T:
    """Return ``work(brain, validation loader, keys)``, for the Brain that the script would fit.

    ``keys`` are the ``min_key`` or ``max_key`` by which the recipe picks a checkpoint for its test.
    The script never gets past ``fit``, as what follows would write results.
    """
    results: list[T] = []
    keys = _test_keys(script)

    def fit(brain: Any, *args: Any, **kwargs: Any) -> None:
        if (split := splits_of("fit", args, kwargs)[-1])[0] != sb.Stage.VALID:
            raise RecipeError(f"{script} gives fit no validation set, so none can be decoded.")
        loader = innermost(loader_for(brain, *split))
        with _loaded(brain, keys, box.shown):
            results.append(work(brain, loader, keys))
        raise Stop

    def on_built(brain: Any) -> None:
        brain.fit, brain.evaluate = partial(fit, brain), stop

    with sandbox(arguments) as box, settled_by(lambda _: Policy()):  # Each trial has its own.
        run_script(script, box.arguments, on_built)
    if not results:
        raise RecipeError(f"{script} never calls fit, which is what names the validation set.")
    return results[0]


@contextmanager
def _loaded(brain: Any, keys: dict[str, str], shown: Callable[[Any], str]) -> Iterator[None]:
    """The Brain as it is in validation, with the weights that the recipe's test would load."""
    checkpointer = brain.checkpointer
    if checkpointer is None:
        raise RecipeError("The recipe's Brain has no checkpointer, so it has no weights to load.")
    if checkpointer.find_checkpoint() is None:
        raise RecipeError(
            f"There is no checkpoint in {shown(checkpointer.checkpoints_dir)}. Train first, or "
            "give the same arguments as in training, such as --output_folder and --seed."
        )
    keys = keys if checkpointer.find_checkpoint(**keys) else {}
    folder, brain.recorded_policy = checkpointer.checkpoints_dir, recorded_for(checkpointer)
    with without_checkpoints(brain):
        brain.on_fit_start()
        with patch.object(checkpointer, "checkpoints_dir", folder):
            brain.loaded_checkpoint = shown(_start_evaluating(brain, keys))
        search_in_every_epoch(brain)
        yield


def _start_evaluating(brain: Any, keys: dict[str, str]) -> str:
    """Call ``on_evaluate_start``, and say which checkpoints it read, since it may average some."""
    checkpointer, stock_open = brain.checkpointer, open
    chosen, load = checkpointer.find_checkpoint(**keys), checkpointer.load_checkpoint
    read: dict[Path, None] = {}

    def open_and_note(file: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | Path) and Path(file).suffix == PARAMFILE_EXT:
            read[Path(file).parent] = None
        return stock_open(file, *args, **kwargs)

    def load_whole(checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal chosen
        load(checkpoint, *args, **kwargs)
        chosen = checkpoint
        read.clear()

    with (
        patch("builtins.open", open_and_note),
        patch.object(checkpointer, "load_checkpoint", load_whole),
    ):
        brain.on_evaluate_start(**keys)
    if len(read) < 2:
        return str(next(iter(read), chosen.path))
    names = ", ".join(sorted(folder.name for folder in read))
    return f"{len(read)} in {chosen.path.parent}, averaged as the recipe does for its test: {names}"


def _test_keys(script: Path) -> dict[str, str]:
    for node in ast.walk(ast.parse(script.read_bytes())):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "evaluate":
            for keyword in node.keywords:
                value = getattr(keyword.value, "value", None)
                if keyword.arg in ("min_key", "max_key") and isinstance(value, str):
                    return {keyword.arg: value}
    return {}
