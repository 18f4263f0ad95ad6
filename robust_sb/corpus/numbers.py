"""Columns of numbers, written with a decimal point or a decimal comma."""

import re

from robust_sb.corpus.entries import Entry, Manifest
from robust_sb.corpus.errors import ManifestError

MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def read_numbers(manifest: Manifest, entries: list[Entry], column: str, remedy: str) -> list[float]:
    """These entries' values. The whole column decides what one such as 1,234 means."""
    texts = [value for entry in entries if isinstance(value := entry.fields[column], str)]
    marks = {"."}
    if any("," in text for text in texts):
        clear = [text for text in texts if not MAYBE_THOUSANDS.fullmatch(text)]
        marks = {mark for mark in ".," if any(mark in text for text in clear)}
        if not marks and manifest.delimiter == ";":
            marks = {","}
    numbers = []
    for entry in entries:
        value = entry.fields[column]
        text = str(value)
        if marks != {"."} or "," in text:
            doubtful = isinstance(value, str) and MAYBE_THOUSANDS.fullmatch(text)
            if doubtful and marks != {text[-4]}:
                raise ambiguous(manifest, entry, column)
        try:
            numbers.append(float(text.replace(",", ".")))
        except ValueError:
            raise ManifestError(
                f"{manifest.where(entry)}: the {column} of {entry.id!r} is {text[:80]!r}, which is "
                f"not a number. {remedy}"
            ) from None
    return numbers


def ambiguous(manifest: Manifest, entry: Entry, column: str) -> ManifestError:
    """The error for a value such as 1,234 that its column does not settle."""
    text = entry.fields[column]
    return ManifestError(
        f"{manifest.where(entry)}: the {column} {text!r} is ambiguous, since {text[-4]!r} could "
        f"mark decimals or thousands. Write every {column} with a decimal point and no thousands "
        "separator."
    )
