"""Undo what this process does to files.

Python announces each file that it opens, moves or deletes to an audit hook. A file that was there
before is first copied to a hidden name beside it. torch and soundfile write from C, so their calls
are wrapped. Other writers in C are not seen.
"""

import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import soundfile
import torch
import torchaudio

_WRITING = os.O_WRONLY | os.O_RDWR
_CACHES = {".cache", "__pycache__"}
_OUTWARD = ("subprocess.Popen", "os.system", "socket.connect", "sqlite3.connect")
_RECORDING: "list[Journal]" = []


class Journal:
    """Within ``recording``, it notes changes; at the end, it takes them back.

    Attributes
    ----------
    keeps_new_files : bool
        Leave the files that are made from now on, such as prepared data, unless they are logs.
    before_acting : callable or None
        Called before the main thread writes a file, starts a program or opens a connection.
    """

    def __init__(self, keeps_new_files: bool = True) -> None:
        self.keeps_new_files = keeps_new_files
        self.before_acting: Callable[[], None] | None = None
        self._undo: dict[Path, Callable[[], Any]] = {}
        self._process: int | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Note changes to files, and undo them on exit. Several journals may record at once."""
        _listen()
        writers = (torch, "save", 1), (soundfile, "write", 0), (torchaudio, "save", 0)
        try:
            with ExitStack() as patches:
                for owner, name, position in writers:
                    noting = self._noting(getattr(owner, name), position)
                    patches.enter_context(patch.object(owner, name, noting))
                _RECORDING.append(self)
                patches.callback(_RECORDING.remove, self)
                self._process = os.getpid()
                yield
        finally:
            self._process = None
            for undo in reversed(self._undo.values()):
                with suppress(OSError):  # Another process was first, or a folder is in use.
                    undo()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What is written within this stays."""
        with patch.object(self, "_process", None):
            yield

    def _noting(self, write: Callable[..., Any], position: int) -> Callable[..., Any]:
        @wraps(write)
        def noting(*args: Any, **kwargs: Any) -> Any:
            named = (kwargs[key] for key in ("f", "file", "uri") if key in kwargs)
            self._on_event("open", (next(named, None) or args[position], "w", os.O_WRONLY))
            return write(*args, **kwargs)

        return noting

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if self._process is None or self._process != os.getpid():
            return
        if event == "open" and args[2] & _WRITING:
            self._note(args[0], is_log=bool(args[2] & os.O_APPEND))
        elif event in ("os.remove", "shutil.rmtree") and args[-1] in (None, -1):
            self._note(args[0])
        elif event == "os.rename" and args[2:] == (-1, -1):
            self._note(args[0])
            self._note(args[1])
        elif event == "tempfile.mkdtemp":  # Its owner removes it.
            self._undo[Path(os.path.realpath(args[0]))] = _keep
        elif event == "os.mkdir" and not os.path.exists(args[0]):
            path = Path(os.path.realpath(os.fsdecode(args[0])))
            self._undo.setdefault(path, _keep if self.keeps_new_files else path.rmdir)
        elif event in _OUTWARD:
            self._announce()

    def _announce(self) -> None:
        if self.before_acting and threading.current_thread() is threading.main_thread():
            self.before_acting()

    def _note(self, name: Any, is_log: bool = False) -> None:
        if not isinstance(name, str | bytes | os.PathLike):  # It is open already.
            return
        path = Path(os.path.realpath(os.fsdecode(name)))
        is_device = path.exists() and not (path.is_file() or path.is_dir())
        if is_device or _CACHES & set(path.parts):
            return
        self._announce()
        if path in self._undo:
            return
        if not path.exists():
            is_kept = self.keeps_new_files and not is_log
            self._undo[path] = _keep if is_kept else lambda: _remove(path)
        elif not any(self._undo.get(folder) is _keep for folder in path.parents):
            self._back_up(path)

    def _back_up(self, path: Path) -> None:
        # The processes of one launch share a copy, which the first of them makes.
        launch = os.getppid() if "LOCAL_RANK" in os.environ else os.getpid()
        backup = path.with_name(f".{path.name}.robust_sb-{launch}")
        with self.paused():
            if path.is_dir() and not backup.exists():
                shutil.copytree(path, backup, symlinks=True)
            elif not backup.exists():
                shutil.copy2(path, backup)
        self._undo[path] = lambda: _put_back(backup, path)


@cache
def _listen() -> None:
    """An audit hook cannot be removed, so there is one for all journals."""

    def tell(event: str, args: tuple[Any, ...]) -> None:
        for journal in _RECORDING:
            journal._on_event(event, args)

    sys.addaudithook(tell)


def _keep() -> None:
    """The undo step for a file that is to stay: it does nothing."""


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def _put_back(backup: Path, path: Path) -> None:
    if backup.is_dir() and path.exists():
        _remove(path)
    # The script may still hold the file open. What it writes later then goes nowhere.
    backup.replace(path)
