"""A run remembers its policy. Each checkpoint records it, and a restart takes it up.

Flags come first, then the newest checkpoint's record, then the YAML. A new run is length-aware.
"""

import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from speechbrain import Brain
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.distributed import if_main_process
from torch.optim.optimizer import register_optimizer_step_post_hook

from robust_sb.compat.upstream import check_names
from robust_sb.running.script import RecipeError, say
from robust_sb.swap import defaults
from robust_sb.swap.conversion import FALLBACKS, Robust
from robust_sb.swap.plan import hparams_of, walk
from robust_sb.swap.policy import Policy, policy_from_command
from robust_sb.utils.checkpoints.private import PrivateCheckpoint

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def keep_policy(brain: Brain, arguments: Sequence[str]) -> Policy:
    """Give a recipe's Brain the policy that its checkpoints record, and record it in new ones.

    This is for a recipe that runs under ``python``, and whose layers all have the YAML's
    ``length_aware`` and ``fallback``. Either key among its command-line ``arguments`` wins over the
    record. Call it before the Brain is used. Returns the policy in force.
    """
    if policy := policy_from_command(brain):
        return policy
    own = _in_the_yaml(brain)
    own = replace(own, length_aware=own.length_aware is not False)
    policy = resolve_policy(brain, overridden_in(arguments), own, always_record=True)
    if _as_recorded(policy) != _as_recorded(own):
        policy.apply(brain)
    return policy


def resolve_policy(
    brain: Brain,
    flags: Policy,
    own: Policy | None = None,
    always_record: bool = False,
    started: float | None = None,
) -> Policy:
    """Work out the policy in force, say what it is, and have new checkpoints record it.

    ``own`` is what a recipe has by itself. Checkpoints saved since ``started`` are this run's.
    """
    checkpointer = checkpointer_of(brain)
    saved = _saved_by(checkpointer)
    fresh = [path for when, path in saved if started and started <= when <= time.time()]
    fresh = [path for path in fresh if Policy.recorded_in(path) is None]
    newest = next((path for _, path in reversed(saved) if path not in fresh), None)
    newest = newest.resolve() if newest and newest.is_symlink() else newest  # As in a sandbox.
    recorded = Policy.recorded_in(newest) if newest else None
    unrecorded = own or _in_the_yaml(brain)
    if newest is None and own is None and defaults.for_a_new_run(brain):
        base = replace(unrecorded, length_aware=True)
    else:
        base = recorded or unrecorded
    policy = flags.over(base)
    if policy.strict and not policy.length_aware:
        raise RecipeError(f"--strict needs --length-aware, and this run has {policy}.")
    say(f"Policy: {policy}. {_origin(flags, policy, base, newest, recorded)}")

    # With nothing of ours in the recipe, a checkpoint of stock's arithmetic stays stock's.
    is_stocks = unrecorded == Policy(FALLBACKS[0], False) and not defaults.refuses(brain)
    blank = unrecorded if is_stocks and not always_record else None
    recorder = _Recorder(policy, base if newest else policy, blank)
    if checkpointer is not None:
        recorder.attach(checkpointer)
    for path in fresh if if_main_process() else ():
        recorder.write(path)
    return policy


def overridden_in(arguments: Sequence[str]) -> Policy:
    """What a recipe's own arguments ask for, as in ``--length_aware False``."""
    words = [part for word in arguments for part in word.split("=", 1)]
    given = dict(pairwise(words))
    fallback = given.get("--fallback")
    length_aware = _BOOLEANS.get(given.get("--length_aware", "").lower())
    return Policy(fallback if fallback in FALLBACKS else None, length_aware)


def checkpointer_of(brain: Brain) -> Checkpointer | None:
    """The Brain's own, or else the one that its script keeps to itself."""
    found = getattr(brain, "checkpointer", None) or hparams_of(brain).get("checkpointer")
    return found if isinstance(found, Checkpointer) else None


def recorded_for(checkpointer: Checkpointer) -> Policy | None:
    """The record of the newest checkpoint."""
    saved = _saved_by(checkpointer)
    return Policy.recorded_in(saved[-1][1]) if saved else None


def record_in(folder: Path, checkpointer: Checkpointer) -> None:
    """Write the record that ``checkpointer`` would put in a checkpoint of its own, if any."""
    if saver := vars(checkpointer).get("_save_checkpoint_metafile"):
        saver.args[0].write(folder)


class _Recorder:
    """Records ``earlier`` in checkpoints until an optimiser steps, and ``policy`` from then on.

    A policy that equals ``blank`` needs no record.
    """

    def __init__(self, policy: Policy, earlier: Policy, blank: Policy | None) -> None:
        self.policy, self.current, self.blank = policy, earlier, blank

    def attach(self, checkpointer: Checkpointer) -> None:
        check_names(Checkpointer)
        vars(checkpointer)["_save_checkpoint_metafile"] = partial(_save, self, checkpointer)
        if self.current != self.policy:
            hook = register_optimizer_step_post_hook(self._on_step)
            weakref.finalize(checkpointer, hook.remove)

    def write(self, folder: Path) -> None:
        if self.blank is None or _as_recorded(self.current) != _as_recorded(self.blank):
            self.current.record(folder)

    def _on_step(self, *_: Any) -> None:
        self.current = self.policy


def _save(
    recorder: _Recorder, checkpointer: Checkpointer, path: Path, *args: Any, **kwargs: Any
) -> Any:
    """Write the policy and then the metadata, so that no checkpoint is found without it."""
    recorder.write(Path(path).parent)
    return type(checkpointer)._save_checkpoint_metafile(checkpointer, path, *args, **kwargs)


def _saved_by(checkpointer: Checkpointer | None) -> list[tuple[float, Path]]:
    """The times and folders of its checkpoints and of the one before validation, oldest first."""
    if checkpointer is None:
        return []
    saved = [(c.meta["unixtime"], Path(c.path)) for c in checkpointer.list_checkpoints()]
    for private in PrivateCheckpoint.all_of(checkpointer):
        if about := private.about():
            saved.append((about["time"], private.path))
    return sorted(saved)


def _in_the_yaml(brain: Brain) -> Policy:
    """The policy that the recipe's YAML or script gives its layers."""
    fallbacks = {part.fallback for _, part in walk(brain) if isinstance(part, Robust)}
    fallback = None if len(fallbacks) > 1 else next(iter(fallbacks), FALLBACKS[0])
    if getattr(brain, "_robust_sb_carries_lengths", False):  # The script has converted it.
        return Policy(fallback, True)
    return Policy(fallback, None if defaults.ON in defaults.choices_in(brain) else False)


def _as_recorded(policy: Policy) -> Policy:
    """The settings that a record holds."""
    return Policy(policy.fallback, policy.length_aware, policy.silence or 0)


def _origin(
    flags: Policy, policy: Policy, base: Policy, newest: Path | None, recorded: Policy | None
) -> str:
    """Where the policy in force comes from, in words."""
    if newest is None:
        return "This is a new run."
    if _as_recorded(policy) != _as_recorded(base):
        trained = "records" if recorded else "has no record, and so had"
        return f"Your flags change it, and scores may change too: {newest} {trained} {base}."
    if recorded:
        return f"It is recorded in {newest}."
    if flags.length_aware is not None or policy.length_aware:
        return f"{newest} has no record."
    return f"{newest} has no record. To see if another suits it better, use robust-sb compare."
