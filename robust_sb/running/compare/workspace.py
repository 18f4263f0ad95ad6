"""Run a recipe up to its ``fit`` on a copy of its output folder, and load its checkpoint."""

import ast
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import speechbrain as sb
from speechbrain.utils.checkpoints import CKPT_PREFIX, PARAMFILE_EXT

from robust_sb.check.hparams import Hparams
from robust_sb.check.rehearsal import sandboxed, search_in_every_epoch
from robust_sb.check.result import CheckError
from robust_sb.corpus.loaders import innermost, is_loader
from robust_sb.running.remembering import recorded_for
from robust_sb.running.script import RecipeError, Stop, run_script
from robust_sb.swap.brain import mix_in
from robust_sb.swap.policy import Policy, settled_by
from robust_sb.utils.private import PRIVATE

T = TypeVar("T")

FOLDER = "output_folder"


def with_trained_brain(
    script: Path, arguments: Sequence[str], work: Callable[[Any, Any, dict[str, str]], T]
) -> T:
    """Return ``work(brain, validation loader, keys)``, for the Brain that the script would fit.

    ``keys`` are the ``min_key`` or ``max_key`` by which the recipe picks a checkpoint for its test.
    The script never gets past ``fit``, as what follows would write results.
    """
    results: list[T] = []
    keys = _test_keys(script)

    class Intercepted(sb.Brain):
        def fit(
            self,
            epoch_counter: Any,
            train_set: Any,
            valid_set: Any = None,
            progressbar: Any = None,
            train_loader_kwargs: Any = None,
            valid_loader_kwargs: Any = None,
        ) -> None:
            if valid_set is None:
                raise RecipeError(f"{script} gives fit no validation set, so none can be decoded.")
            if not is_loader(valid_set):
                options = {**(valid_loader_kwargs or {}), "ckpt_prefix": None}
                valid_set = self.make_dataloader(valid_set, sb.Stage.VALID, **options)
            with _loaded(self, keys, shown):
                results.append(work(self, innermost(valid_set), keys))
            raise Stop

        def evaluate(self, *args: Any, **kwargs: Any) -> None:
            raise Stop

    with _copied_output(arguments) as (redirected, shown), ExitStack() as patches:
        for module in (sb, sb.core):  # It would overwrite the run's log and hyperparams.yaml.
            patches.enter_context(patch.object(module, "create_experiment_directory"))
        patches.enter_context(settled_by(lambda _: Policy()))  # Each trial has its own.
        run_script(script, redirected, partial(mix_in, mixin=Intercepted))
    if not results:
        raise RecipeError(f"{script} never calls fit, which is what names the validation set.")
    return results[0]


@contextmanager
def _loaded(brain: Any, keys: dict[str, str], shown: Callable[[Any], str]) -> Iterator[None]:
    """The Brain as it is in validation, with the weights that the recipe's test would load."""
    checkpointer = brain.checkpointer
    if checkpointer is None:
        raise RecipeError(
            "The recipe's Brain has no checkpointer, so there are no weights to load."
        )
    if checkpointer.find_checkpoint() is None:
        raise RecipeError(
            f"There is no checkpoint in {shown(checkpointer.checkpoints_dir)}. Train first, or "
            "give the same arguments as in training, such as --output_folder and --seed."
        )
    keys = keys if checkpointer.find_checkpoint(**keys) else {}
    folder, brain.recorded_policy = checkpointer.checkpoints_dir, recorded_for(checkpointer)
    with sandboxed(brain):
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


@contextmanager
def _copied_output(arguments: Sequence[str]) -> Iterator[tuple[list[str], Callable[[Any], str]]]:
    """Arguments that point at a copy of the output folder, and a way to name paths in the original.

    Recipes write manifests, tokenizers and label maps there before they build a Brain.
    """
    original, data = _folders(arguments)
    if original is None:
        yield list(arguments), str
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "output")
        if original.is_dir():
            _copy(original.resolve(), copy, {data and data.resolve(), Path(scratch).resolve()})
        flag, words = f"--{FOLDER}", ["", *arguments]
        kept = [
            b for a, b in zip(words, arguments, strict=False) if flag not in (a, b.split("=")[0])
        ]
        kept = [_moved(word, original, copy) for word in kept]
        yield [*kept, f"{flag}={copy}"], lambda path: str(path).replace(str(copy), str(original))


def _moved(word: str, original: Path, copy: Path) -> str:
    """An argument such as ``--save_folder=out/save`` follows the folder that it lies in."""
    flag, equals, value = word.rpartition("=")
    path = Path(os.path.realpath(value))
    if "/" not in value or not path.is_relative_to(original.resolve()) or not os.path.exists(path):
        return word
    return f"{flag}{equals}{copy / path.relative_to(original.resolve())}"


def _folders(arguments: Sequence[str]) -> list[Path | None]:
    if not any(word.endswith((".yaml", ".yml")) for word in arguments):
        return [None, None]
    path, _, overrides = sb.parse_arguments(list(arguments))
    try:
        hparams = Hparams(path, overrides)
        values = [hparams.value(key) for key in (FOLDER, "data_folder")]
    except CheckError as error:
        raise RecipeError(str(error)) from error
    return [Path(value) if isinstance(value, str) else None for value in values]


def _copy(source: Path, target: Path, linked: set[Path | None]) -> None:
    """Copy an output folder. Checkpoints, the corpus and links are linked instead."""
    target.mkdir()
    for path in source.iterdir():
        is_checkpoint = path.name.startswith(CKPT_PREFIX) or path.name == PRIVATE
        if is_checkpoint or path in linked or (path.is_symlink() and not path.is_dir()):
            os.symlink(path.resolve(), target / path.name)
        elif path.is_dir() and path.resolve() not in (source, *source.parents):
            _copy(path.resolve(), target / path.name, linked)
        elif path.is_file():
            shutil.copy2(path, target / path.name)
