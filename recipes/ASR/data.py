"""Writes a corpus's manifests, and turns manifests into datasets of waveforms and tokens."""

import csv
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import soundfile
import torch
from sentencepiece import SentencePieceProcessor
from speechbrain.dataio.dataset import DynamicItemDataset
from torch import Tensor

from robust_sb.corpus.audio import audio_source, load_audio
from robust_sb.corpus.manifest import load_dataset

SPLITS = ("train", "valid", "test")


class Clip(NamedTuple):
    """A recording, whose file name is its ID."""

    path: Path
    speaker: str
    text: str


def write_manifests(hparams: Mapping[str, Any], splits: Mapping[str, list[Clip]]) -> None:
    """Write each split to the file that the YAML names for it."""
    for split, clips in splits.items():
        if not clips:
            raise ValueError(f"{hparams['data_folder']} has no {split} clips. Is it complete?")
        rows = [
            [path.stem, soundfile.info(path).duration, path.resolve(), speaker, text]
            for path, speaker, text in clips
        ]
        with open(hparams[f"{split}_csv"], "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["ID", "duration", "wav", "spk_id", "wrd"], *rows])


def read_split(hparams: Mapping[str, Any], split: str) -> DynamicItemDataset:
    """Read ``train``, ``valid`` or ``test``, and check that it has the fields we need."""
    path = hparams[f"{split}_csv"]
    dataset = load_dataset(path, {"data_root": hparams["data_folder"]})
    for name, entry in dataset.data.items():
        for key in ("duration", "wav", hparams["text_key"]):
            if entry.get(key) is None:
                raise ValueError(
                    f"{path}: {name!r} has no {key!r}, only {list(entry)}. The recipe needs "
                    "duration, wav and the transcript field that text_key names."
                )
    return dataset


def transcripts(dataset: DynamicItemDataset, text_key: str) -> dict[str, str]:
    """Each ID's transcript, with single spaces between its words. JSON may give a list of them."""
    return {name: " ".join(_words(entry[text_key])) for name, entry in dataset.data.items()}


def _words(text: Any) -> list[str]:
    parts = text if isinstance(text, list) else [text]
    return [word for part in parts for word in str(part).split()]


def add_pipelines(
    dataset: DynamicItemDataset, hparams: Mapping[str, Any], tokenizer: SentencePieceProcessor
) -> None:
    """Make ``dataset`` give ``id``, mono ``sig``, ``reference``, and its tokens in each form."""
    audio = _Audio(dataset.data, hparams["sample_rate"], hparams["cache_audio"])
    texts = transcripts(dataset, hparams["text_key"])
    dataset.add_dynamic_item(audio, takes="id", provides="sig")
    dataset.add_dynamic_item(texts.get, takes="id", provides="reference")
    forms: dict[str, tuple[list[int], list[int]]] = {"tokens": ([], [])}
    if "seq_lin" in hparams:
        forms["tokens_bos"] = [hparams["bos_index"]], []
        forms["tokens_eos"] = [], [hparams["eos_index"]]
    for name, (before, after) in forms.items():
        encode = functools.partial(_encode, tokenizer, before, after)
        dataset.add_dynamic_item(encode, takes="reference", provides=name)
    dataset.set_output_keys(["id", "sig", "reference", *forms])


class _Audio:
    """Loads an ID's audio. Unlike a closure, it can be sent to a spawned loader worker."""

    def __init__(self, entries: Mapping[str, Any], sample_rate: int, cache: bool) -> None:
        self.entries = entries
        self.sample_rate = sample_rate
        self.cache: dict[str, Tensor] | None = {} if cache else None

    def __call__(self, name: str) -> Tensor:
        if self.cache is not None and name in self.cache:
            return self.cache[name]
        wav = load_audio(audio_source(self.entries[name]), self.sample_rate)
        if self.cache is not None:
            self.cache[name] = wav
        return wav


def _encode(
    tokenizer: SentencePieceProcessor, before: list[int], after: list[int], text: str
) -> Tensor:
    return torch.tensor([*before, *tokenizer.encode(text), *after], dtype=torch.long)
