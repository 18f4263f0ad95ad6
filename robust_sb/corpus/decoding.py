"""The samples of one audio file, whether or not its header has their number right."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import soundfile

from robust_sb.corpus.errors import AudioError, shorten

_UNKNOWN = 2**63 - 1  # libsndfile's count for a file whose header has none.
_BLOCK = 2**20
_MP3_RUN_UP = 2**15  # A frame borrows bits from those before it, which a seek passes over.
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")


class _Sequential(soundfile.SoundFile):
    """soundfile seeks after each read, which fails at the end of a file of unknown length."""

    def seekable(self) -> bool:
        return False


class _Unsized(io.FileIO):
    """An MP3 file from its first frame on, which does not tell its size.

    Without a Xing header, libsndfile divides the size by the first frame's, and never reads past
    that estimate. At a variable bit rate this loses most of a clip. Given no size, it counts the
    frames.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._start = 0
        while (tag := self.read(10)).startswith(b"ID3"):
            self._start += 10 + sum(byte << 7 * i for i, byte in enumerate(tag[:5:-1]))
            self.seek(0)
        self.seek(0)
        if frame := _MP3_FRAME.search(self.read(4096)):
            self._start += frame.start()
        self.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        target = {os.SEEK_SET: offset, os.SEEK_CUR: self.tell() + offset, os.SEEK_END: 0}[whence]
        return super().seek(self._start + target) - self._start

    def tell(self) -> int:
        return super().tell() - self._start


class AudioFile:
    """An open file, to be read once. A ``stop`` of None is its end, and so is one beyond that."""

    def __init__(self, path: str | os.PathLike[str], closer: ExitStack) -> None:
        self._path, self._closer = path, closer
        self._file = closer.enter_context(_Sequential(path))
        self._format = self._file.format
        self._is_estimate = self._format == "MP3"
        self.sample_rate: int = self._file.samplerate
        self.channels: int = self._file.channels
        self.length: int = self._file.frames
        if self.length == _UNKNOWN:
            with _Sequential(path) as file:
                self.length = sum(map(len, _blocks(file, _UNKNOWN)))

    def promised(self, start: int, stop: int | None) -> int:
        """How many of these samples the file should have."""
        if self._is_estimate and (stop is None or stop > self.length):
            self._count_mp3_frames()
        return max((self.length if stop is None else min(stop, self.length)) - start, 0)

    def count(self, start: int, stop: int | None) -> int:
        """How many samples ``read`` would give, found as cheaply as the format allows."""
        if self._format == "MP3":
            return sum(map(len, self.blocks(start, stop)))
        count = self.promised(start, stop)
        if count and self._format == "FLAC" and self._file.frames != _UNKNOWN:
            self.read(start + count - 1, start + count)
        return count

    def read(self, start: int, stop: int | None) -> np.ndarray:
        """The samples as float32, ``[time, channels]``."""
        return np.concatenate([np.zeros((0, self.channels), "float32"), *self.blocks(start, stop)])

    def blocks(self, start: int, stop: int | None) -> Iterator[np.ndarray]:
        """The samples that ``read`` would return, a block at a time."""
        count = self.promised(start, stop)
        if count and start:
            run_up = min(start, _MP3_RUN_UP) if self._format == "MP3" else 0
            if self._file.frames == _UNKNOWN:  # Seeking is not reliable without a length.
                run_up = start
            if run_up < start:
                self._file.seek(start - run_up)
            for _ in _blocks(self._file, run_up):
                pass
        for block in _blocks(self._file, count):
            count -= len(block)
            yield block
        if count and self._format == "FLAC":
            raise soundfile.SoundFileError("it ends before its header says")

    def _count_mp3_frames(self) -> None:
        """Get an MP3's true length. This scans the file, so it is done only to reach its end."""
        self._is_estimate = False
        with suppress(soundfile.SoundFileError):
            raw = self._closer.enter_context(_Unsized(self._path))
            counted = self._closer.enter_context(_Sequential(raw))
            if counted.frames not in (self.length, _UNKNOWN):
                self._file, self.length = counted, counted.frames


def _blocks(file: soundfile.SoundFile, count: int) -> Iterator[np.ndarray]:
    while count and len(block := file.read(min(count, _BLOCK), "float32", always_2d=True)):
        count -= len(block)
        yield block


@contextmanager
def open_audio(path: str | os.PathLike[str]) -> Iterator[AudioFile]:
    """Open a file. Whatever libsndfile refuses, now or while reading, is an ``AudioError``."""
    if not os.path.exists(path):
        raise FileNotFoundError(shorten(f"There is no audio file at '{path}'."))
    if not Path(path).is_file():
        raise AudioError(f"{path} is not a regular file.")
    try:
        with ExitStack() as closer:
            yield AudioFile(path, closer)
    except (soundfile.SoundFileError, TypeError, UnicodeError) as error:  # TypeError: raw PCM
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise AudioError(
            f"Cannot read {path} as audio ({cause}). Replace it, or convert it to WAV or FLAC."
        ) from error
