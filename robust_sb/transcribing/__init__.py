"""``robust-sb transcribe``: a recogniser, files of any length, and batches that fit."""
