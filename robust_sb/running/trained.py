"""Run a recipe on a copy of its output folder, and load its checkpoint in place of training."""

import ast
import builtins
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import speechbrain as sb
from speechbrain.utils.checkpoints import PARAMFILE_EXT
from torch.nn.modules.module import register_module_forward_pre_hook

from robust_sb.check.preflight import loader_for, search_in_every_epoch, without_checkpoints
from robust_sb.core.context import patched
from robust_sb.corpus.loaders import innermost
from robust_sb.running.hooks import BrainHooks, Method, splits_of
from robust_sb.running.remembering import recorded_for
from robust_sb.running.sandbox import sandbox
from robust_sb.running.script import RecipeError, Stop, run_script, stop
from robust_sb.swap.policy import Policy, policy_resolved_by

T = TypeVar("T")
_KEYS = ("min_key", "max_key")


class Trained(NamedTuple):
    """A Brain with the weights of its test, its validation loader and the script's arguments.

    ``keys`` are the ``min_key`` or ``max_key`` by which the recipe picks a checkpoint for its test.
    """

    brain: Any
    loader: Any
    keys: dict[str, str]
    arguments: list[str]


def with_trained_brain(
    script: Path, arguments: Sequence[str], work: Callable[[Trained], T], as_tested: bool = False
) -> T:
    """Return ``work`` of the Brain that the script would fit. Nothing is trained.

    The script is stopped at ``fit``. With ``as_tested`` it goes on to ``evaluate``, since it may
    build its searcher in between, unless it first runs its model or acts outside the sandbox.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise RecipeError("This command runs in one process. Start it without torchrun.")
    keys, guards = _test_keys(script), ExitStack()
    fitted: list[tuple[Any, Any]] = []
    results: list[T] = []

    def finish(brain: sb.Brain, loader: Any) -> None:
        guards.close()
        fitted.clear()
        with _loaded(brain, keys, box.shown):
            results.append(work(Trained(brain, loader, keys, box.arguments)))

    def fit(own: Method, brain: sb.Brain, *args: Any, **kwargs: Any) -> None:
        if (split := splits_of("fit", args, kwargs)[-1])[0] != sb.Stage.VALID:
            raise RecipeError(f"{script} gives fit no validation set, so none can be decoded.")
        fitted.append((brain, innermost(loader_for(brain, *split))))
        if not as_tested:
            evaluate(own, brain)
        guards.enter_context(box.sealed())
        guards.enter_context(register_module_forward_pre_hook(stop))

    def evaluate(own: Method, brain: sb.Brain, *_: Any, **kwargs: Any) -> None:
        if given := {key: kwargs[key] for key in _KEYS if kwargs.get(key)}:
            keys.clear()
            keys.update(given)
        if fitted:
            finish(brain, fitted[-1][1])
        raise Stop

    def on_built(brain: sb.Brain) -> None:
        vars(brain).update(BrainHooks(fit=fit, evaluate=evaluate).above(brain))

    # The caller gives the Brain a policy.
    with sandbox(arguments) as box, policy_resolved_by(lambda _: Policy()), guards:
        try:
            run_script(script, box.arguments, on_built)
        except Exception:
            if not fitted:  # Else the script has missed what its training would have left.
                raise
        if fitted:
            with patched(sys, path=[str(script.resolve().parent), *sys.path]):
                finish(*fitted[-1])
    if not results:
        raise RecipeError(f"{script} never calls fit, which is what names the validation set.")
    return results[0]


@contextmanager
def _loaded(brain: sb.Brain, keys: dict[str, str], shown: Callable[[Any], str]) -> Iterator[None]:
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
        with patched(checkpointer, checkpoints_dir=folder):
            brain.loaded_checkpoint = shown(_start_evaluating(brain, keys))
        search_in_every_epoch(brain)
        yield


def _start_evaluating(brain: sb.Brain, keys: dict[str, str]) -> str:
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
        patched(builtins, open=open_and_note),
        patched(checkpointer, load_checkpoint=load_whole),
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
                if keyword.arg in _KEYS and isinstance(value, str):
                    return {keyword.arg: value}
    return {}
