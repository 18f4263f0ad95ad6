"""The error of a command that cannot start."""


class TranscribeError(ValueError):
    """The model or the audio was not named in a way that can be used. The message says why."""
