"""Try SpeechBrain's own loader on a manifest that ours has read."""

from collections.abc import Mapping
from typing import Any

from speechbrain.dataio.dataset import DynamicItemDataset

from robust_sb.check.result import Finding, Result
from robust_sb.core.diagnosis import brief
from robust_sb.corpus.entries import AUDIO_COLUMNS, LENGTH_COLUMNS, TEXT_COLUMNS, Entry
from robust_sb.corpus.errors import shorten

_WANTS = {
    "csv": "comma-separated UTF-8 without a byte-order mark, its header on line 1",
    "json": "UTF-8 JSON without a byte-order mark",
    "nemo": "one JSON object from IDs to fields, not NeMo's JSON lines",
}


def try_stock_loader(
    result: Result, path: str, format: str, first: Entry, replacements: Mapping[str, Any]
) -> None:
    """Add a finding if it refuses the file, and a note where it reads ``first`` in another way."""
    load = DynamicItemDataset.from_csv if format == "csv" else DynamicItemDataset.from_json
    try:
        theirs = load(path, dict(replacements)).data.get(first.id, {})
    except Exception as error:
        message = (
            f"SpeechBrain's own loader refuses {path} ({brief(error)}). It wants "
            f"{_WANTS[format]}; or load it with robust_sb.corpus.manifest.load_dataset."
        )
        result.findings.append(Finding("stock_loader", None, message, path))
        return
    for name in (*AUDIO_COLUMNS, *LENGTH_COLUMNS, *TEXT_COLUMNS):
        if name in first.fields and name not in theirs:
            note = f"finds no column spelled {name!r} in {path}"
        elif name in AUDIO_COLUMNS and theirs.get(name) != first.fields.get(name):
            note = f"reads {path}'s first {name} as {theirs[name]!r}"
        else:
            continue
        result.notes.append(shorten(f"SpeechBrain's own loader {note}."))
