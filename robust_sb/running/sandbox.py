"""Where ``--dry-run`` and ``compare`` run a script: on a copy of its output folder."""

import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import soundfile
import speechbrain as sb
import torch
import torchaudio
from speechbrain.utils.checkpoints import CKPT_PREFIX

from robust_sb.check.hparams import Hparams
from robust_sb.check.report import CheckError
from robust_sb.core.context import patched
from robust_sb.running.script import RecipeError, Stop
from robust_sb.utils.checkpoints.private import PRIVATE

FOLDER = "output_folder"

_OUTWARD = ("subprocess.Popen", "os.system", "socket.connect", "sqlite3.connect")
_SEALED: "list[Sandbox]" = []


@dataclass
class Sandbox:
    """A script's ``arguments``, which name a ``copy`` in place of the ``original`` output folder.

    Both are None if its YAML has no ``output_folder``.
    """

    arguments: list[str]
    original: Path | None = None
    copy: Path | None = None

    def shown(self, path: Any) -> str:
        """A path in the copy, as the user knows it."""
        return str(path).replace(str(self.copy), str(self.original))

    @contextmanager
    def sealed(self) -> Iterator[None]:
        """Within this, the script is stopped before it writes or acts outside the copy."""
        _listen()
        with ExitStack() as stack:
            # These write from C, which Python does not announce.
            writers = (torch, "save", 1), (soundfile, "write", 0), (torchaudio, "save", 0)
            for owner, name, at in writers:
                guarded = partial(_announcing, getattr(owner, name), at)
                stack.enter_context(patched(owner, **{name: guarded}))
            _SEALED.append(self)
            stack.callback(_SEALED.remove, self)
            yield

    def _allows(self, name: Any) -> bool:
        if not isinstance(name, str | bytes | os.PathLike):  # It is open already.
            return True
        path = Path(os.path.realpath(os.fsdecode(name)))
        is_inside = self.copy is not None and path.is_relative_to(self.copy)
        return is_inside or path.is_char_device() or "__pycache__" in path.parts


@contextmanager
def sandbox(arguments: Sequence[str]) -> Iterator[Sandbox]:
    """Yield a sandbox for a script with these ``arguments``, and delete it afterwards."""
    original, data = _folders(arguments)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as patches:
        for module in (sb, sb.core):  # With no copy, it would overwrite the log of a real run.
            patches.enter_context(patched(module, create_experiment_directory=_make_folder))
        if original is None:
            yield Sandbox(list(arguments))
            return
        copy = Path(scratch).resolve() / "output"
        if original.is_dir():
            _copy(original.resolve(), copy, {data and data.resolve(), copy.parent})
            _repoint(copy / "hyperparams.yaml", original, copy)
        flag, words = f"--{FOLDER}", ["", *arguments]
        kept = [
            b for a, b in zip(words, arguments, strict=False) if flag not in (a, b.split("=")[0])
        ]
        kept = [_moved(word, original, copy) for word in kept]
        yield Sandbox([*kept, f"{flag}={copy}"], original, copy)


def _repoint(file: Path, original: Path, copy: Path) -> None:
    """SpeechBrain's copy of a run's YAML has the output folder written out in every path."""
    if file.is_file() and not file.is_symlink():
        pattern = rf"(?<=\s)(\./)?{re.escape(str(original))}(?=/|\s*$)"
        text = file.read_text(encoding="utf-8")
        file.write_text(re.sub(pattern, lambda _: str(copy), text, flags=re.M), encoding="utf-8")


def _make_folder(experiment_directory: Any, *_: Any, **__: Any) -> None:
    os.makedirs(experiment_directory, exist_ok=True)


def _announcing(write: Any, place: int, /, *args: Any, **kwargs: Any) -> Any:
    named = (kwargs[key] for key in ("f", "file", "uri") if key in kwargs)
    _before("open", (next(named, None) or args[place], "w", os.O_WRONLY))
    return write(*args, **kwargs)


@cache
def _listen() -> None:
    """An audit hook cannot be removed, so there is one for all sandboxes."""
    sys.addaudithook(_before)


def _before(event: str, args: tuple[Any, ...]) -> None:
    if not _SEALED or threading.current_thread() is not threading.main_thread():
        return
    is_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    # With a folder's descriptor, it is a step of an rmtree that was allowed.
    is_removal = event in ("os.remove", "shutil.rmtree") and args[-1] in (None, -1)
    paths = args[:2] if event == "os.rename" else args[:1] if is_write or is_removal else ()
    if event in _OUTWARD or not all(map(_SEALED[-1]._allows, paths)):
        raise Stop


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
