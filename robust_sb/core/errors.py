"""The exceptions that robust_sb raises."""


class InputTooShortError(RuntimeError):
    """A layer got fewer frames than it can work with.

    Attributes
    ----------
    length : int
        The number of frames given.
    needed : int
        The fewest frames that would do.
    where : str
        The layer's path in its model.
    """

    def __init__(self, length: int, needed: int = 1, where: str = "The layer") -> None:
        super().__init__(length, needed, where)
        self.length = length
        self.needed = needed
        self.where = where

    def __str__(self) -> str:
        return (
            f"{self.where} got {self.length} frames and needs at least {self.needed}. Remove empty "
            "utterances with MinLengthSampler, or run `robust-sb check` to list them."
        )
