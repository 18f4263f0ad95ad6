"""Transcribe real speech with published weights, alone and in batches, and print Markdown tables.

    python benchmarks/pretrained.py --an4 an4 --fsdd fsdd

It downloads facebook/wav2vec2-base-960h and openai/whisper-tiny. The three contestants take turns
on each batch, so that a busy machine slows them alike. The times cover the model and the search.
"""

import argparse
import copy
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import speechbrain.integrations.huggingface as stock
import torch
import transformers
from huggingface_hub.constants import HF_HUB_CACHE
from speechbrain.decoders import ctc_greedy_decode
from speechbrain.decoders.seq2seq import S2SWhisperGreedySearcher
from speechbrain.utils.data_utils import batch_pad_right
from speechbrain.utils.edit_distance import accumulatable_wer_stats
from torch import Tensor

import robust_sb
from robust_sb.corpus.audio import load_audio
from robust_sb.ragged.relative import carry_both

WAV2VEC2, WHISPER = "facebook/wav2vec2-base-960h", "openai/whisper-tiny"
SAMPLE_RATE, BATCH_SIZE, FSDD_CLIPS = 16000, 8, 100
WHISPER_TOKENS = 15  # Enough for a digit. It ends a search that repeats itself.

Transcribe = Callable[[Any, Tensor, Tensor], list[str]]


@dataclass
class Tally:
    """One contestant's transcripts and times."""

    texts: list[str] = field(default_factory=list)
    wall: float = 0.0
    cpu: float = 0.0

    def add(self, transcribe: Callable[[], list[str]]) -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        self.texts += transcribe()
        self.wall += time.perf_counter() - wall
        self.cpu += time.process_time() - cpu


@torch.no_grad()
def compare(model: Any, transcribe: Transcribe, files: list[Path]) -> dict[str, Tally]:
    """Stock alone, stock in batches, and a converted copy in the same batches."""
    ours = robust_sb.convert(copy.deepcopy(model))
    alone, batched, exact = Tally(), Tally(), Tally()
    for each in model, ours:  # The first call reads the weights from disk.
        transcribe(each, torch.zeros(1, SAMPLE_RATE), torch.ones(1))
    for start in range(0, len(files), BATCH_SIZE):
        clips = [load_audio(str(file), SAMPLE_RATE) for file in files[start : start + BATCH_SIZE]]
        wavs, lengths = batch_pad_right(clips)
        for clip in clips:
            alone.add(partial(transcribe, model, clip.unsqueeze(0), torch.ones(1)))
        batched.add(partial(transcribe, model, wavs, lengths))
        exact.add(partial(transcribe, ours, *carry_both(wavs, lengths)))
    return {"stock, alone": alone, "stock, batched": batched, "robust_sb, batched": exact}


def show(title: str, tallies: dict[str, Tally], references: list[str] | None = None) -> None:
    alone, batched, _ = tallies.values()
    print(f"\n{title}: {len(alone.texts)} utterances, shuffled batches of {BATCH_SIZE}\n")
    print("| Run | WER | Transcripts changed | Wall s | CPU s | CPU time over stock's batched |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, tally in tallies.items():
        changed = sum(a != b for a, b in zip(alone.texts, tally.texts, strict=True))
        wer = "-"
        if references:
            words = ([text.split() for text in texts] for texts in (references, tally.texts))
            wer = f"{accumulatable_wer_stats(*words)['WER']:.1f}%"
        times = f"{tally.wall:.1f} | {tally.cpu:.1f} | {tally.cpu / batched.cpu:.2f}"
        print(f"| {name} | {wer} | {changed} | {times} |", flush=True)


def wav2vec2_on_an4(folder: Path, seed: int) -> None:
    names, lines = (
        (folder / f"etc/an4_test.{kind}").read_text().splitlines()
        for kind in ("fileids", "transcription")
    )
    utterances = list(zip(names, lines, strict=True))
    random.Random(seed).shuffle(utterances)
    head = transformers.AutoModelForCTC.from_pretrained(WAV2VEC2).lm_head
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(WAV2VEC2)

    def transcribe(model: Any, wavs: Tensor, lengths: Tensor) -> list[str]:
        scores = head(model(wavs, lengths)).log_softmax(-1)
        rows = ctc_greedy_decode(scores, lengths, blank_id=tokenizer.pad_token_id)
        return [" ".join(tokenizer.decode(row, group_tokens=False).split()) for row in rows]

    model = stock.Wav2Vec2(WAV2VEC2, HF_HUB_CACHE, freeze=True).eval()
    tallies = compare(model, transcribe, [folder / f"wav/{name}.wav" for name, _ in utterances])
    show(f"{WAV2VEC2} on AN4's test set", tallies, [line.split("(")[0] for _, line in utterances])


def whisper_on_fsdd(folder: Path, seed: int) -> None:
    def transcribe(model: Any, wavs: Tensor, lengths: Tensor) -> list[str]:
        states = model.forward_encoder(model._get_mel(wavs))
        ratio = WHISPER_TOKENS / states.size(1)
        search = S2SWhisperGreedySearcher(model, min_decode_ratio=0.0, max_decode_ratio=ratio)
        rows = search(states, lengths)[0]
        return [model.tokenizer.decode(row, skip_special_tokens=True).strip() for row in rows]

    files = random.Random(seed).sample(sorted(folder.glob("recordings/*_[0-4].wav")), FSDD_CLIPS)
    model = stock.Whisper(WHISPER, HF_HUB_CACHE, language="english").eval()
    show(f"{WHISPER} on FSDD's test set", compare(model, transcribe, files))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--an4", type=Path, help="AN4's folder, which holds etc/ and wav/")
    parser.add_argument("--fsdd", type=Path, help="FSDD's folder, which holds recordings/")
    parser.add_argument("--seed", type=int, default=0, help="of the batches and of FSDD's sample")
    args = parser.parse_args()
    if not (args.an4 or args.fsdd):
        parser.error("give --an4, --fsdd or both")
    for folder, part in (args.an4, "etc/an4_test.fileids"), (args.fsdd, "recordings"):
        if folder and not (folder / part).exists():
            parser.error(f"{folder} has no {part}. Give the folder that the data set unpacks to.")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{versions}, {torch.get_num_threads()} CPU threads")
    if args.an4:
        wav2vec2_on_an4(args.an4, args.seed)
    if args.fsdd:
        whisper_on_fsdd(args.fsdd, args.seed)


if __name__ == "__main__":
    main()
