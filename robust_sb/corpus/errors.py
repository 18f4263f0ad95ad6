"""The errors of manifests and audio, which stay short whatever they quote."""

import re

_LONG_WORD = re.compile(r"(\S{200})\S{100,}(\S{60})")
_LONGEST = 1200


def shorten(message: str) -> str:
    """Cut the middle out of a long message or word, which keeps the place and the remedy.

    >>> len(shorten(f"a.csv: {'x' * 10**6} is wrong."))
    280
    """
    if len(message) > _LONGEST:
        message = f"{message[: _LONGEST // 2]}...{message[-_LONGEST // 2 :]}"
    return _LONG_WORD.sub(r"\1...\2", message)


class _ShortError(ValueError):
    def __str__(self) -> str:
        return shorten(super().__str__())


class AudioError(_ShortError):
    """A file is not audio that can be read, or a segment of it makes no sense."""


class ManifestError(_ShortError):
    """A manifest cannot be read, or can be read in more than one way."""


class MissingReplacementError(ManifestError):
    """An audio path holds a variable that was given no value."""
