"""Turns the manifests into datasets of waveforms and tokens."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from sentencepiece import SentencePieceProcessor
from speechbrain.dataio.dataset import DynamicItemDataset
from torch import Tensor

from robust_sb.corpus.audio import audio_source, load_audio
from robust_sb.corpus.manifest import load_dataset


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
    """Make ``dataset`` give ``id``, mono ``sig``, ``reference`` and ``tokens``."""
    audio = _Audio(dataset.data, hparams["sample_rate"], hparams["cache_audio"])
    texts = transcripts(dataset, hparams["text_key"])
    dataset.add_dynamic_item(audio, takes="id", provides="sig")
    dataset.add_dynamic_item(texts.get, takes="id", provides="reference")
    encode = functools.partial(_encode, tokenizer)
    dataset.add_dynamic_item(encode, takes="reference", provides="tokens")
    dataset.set_output_keys(["id", "sig", "reference", "tokens"])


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


def _encode(tokenizer: SentencePieceProcessor, text: str) -> Tensor:
    return torch.tensor(tokenizer.encode(text), dtype=torch.long)
