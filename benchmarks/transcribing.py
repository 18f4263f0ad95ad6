"""``transcribe`` on AN4 and FSDD: its errors, its time beside other tools, and its memory.

    python -m benchmarks.transcribing an4 fsdd/recordings [--only whisper silence wav2vec2 hour]

It downloads whisper-tiny and wav2vec2-base-960h. `whisper` needs pip install faster-whisper.
"""

import argparse
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
import torch
import transformers
from speechbrain.utils.edit_distance import accumulatable_wer_stats

import robust_sb
from benchmarks.long_audio import in_new_processes, peak
from benchmarks.tables import print_table
from robust_sb.corpus.audio import load_audio

WHISPER, WAV2VEC2, RATE = "openai/whisper-tiny", "facebook/wav2vec2-base-960h", 16000
UTTERANCES = 130  # All of AN4's test split.
HISS = 0.003

Tool = Callable[[list[Path]], list[str]]


def an4(args: argparse.Namespace) -> tuple[list[Path], list[str]]:
    names, lines = (
        (args.an4 / f"etc/an4_{args.split}.{kind}").read_text().splitlines()
        for kind in ("fileids", "transcription")
    )
    kept = sorted(random.Random(0).sample(range(len(names)), UTTERANCES))
    texts = [re.sub(r"</?s>|\(.*", "", lines[i]).strip() for i in kept]
    return [args.an4 / f"wav/{names[i]}.wav" for i in kept], texts


def ours(model: str, files: list[Path], **options: Any) -> list[str]:
    found = {r.path: r.text for r in robust_sb.transcribe(model, files, device="cpu", **options)}
    return [found[str(file)] or "" for file in files]


def pipeline(files: list[Path]) -> list[str]:
    """A long recording gets Whisper's own thresholds for silence."""
    asr: Any = transformers.pipeline("automatic-speech-recognition", WHISPER, device="cpu")
    clips, options = (
        [load_audio(file, RATE).numpy() for file in files],
        {"num_beams": 1, "language": "en"},
    )
    if len(files) == 1:
        limits = {"no_speech_threshold": 0.6, "logprob_threshold": -1.0, "temperature": 0.0}
        return [asr(clips[0], return_timestamps=True, generate_kwargs=options | limits)["text"]]
    return [result["text"] for result in asr(clips, batch_size=8, generate_kwargs=options)]


def faster_whisper(folder: Path) -> Tool:
    """The same weights in fp32, with greedy search and its own detector of speech."""
    import ctranslate2
    from faster_whisper import WhisperModel

    converter = ctranslate2.converters.TransformersConverter(WHISPER, copy_files=["tokenizer.json"])
    converter.convert(str(folder))

    def run(files: list[Path]) -> list[str]:
        model = WhisperModel(
            str(folder), "cpu", compute_type="float32", cpu_threads=torch.get_num_threads()
        )
        found = (
            model.transcribe(str(f), "en", beam_size=1, temperature=0, vad_filter=True)
            for f in files
        )
        return ["".join(segment.text for segment in segments) for segments, _ in found]

    return run


def scored(tool: Tool, files: list[Path], references: list[str], *units: Any) -> list[str]:
    """The error rate in each of these units, and the seconds with the loading of the model."""
    start, texts = time.perf_counter(), tool(files)
    seconds, rates = time.perf_counter() - start, []
    for split in units:
        wanted = list(map(split, references))
        wanted = wanted if len(files) > 1 else [[unit for row in wanted for unit in row]]
        rates.append(f"{accumulatable_wer_stats(wanted, list(map(split, texts)))['WER']:.1f}")
    return [*rates, f"{seconds:.0f}"]


def whisper(args: argparse.Namespace, folder: Path) -> None:
    (files, references), draws = an4(args), np.random.default_rng(0)
    with soundfile.SoundFile(joined := folder / "joined.wav", "w", RATE, 1) as output:
        for file in files:
            output.write(load_audio(file, RATE).numpy())
            output.write(draws.normal(0, HISS, round(draws.uniform(1, 60) * RATE)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(WHISPER)

    def words(text: str) -> list[str]:
        """Each digit is a word, as the normaliser joins the numbers of two utterances."""
        return re.findall(r"\d|[^\W\d]+", tokenizer.normalize(text))

    def letters(text: str) -> list[str]:
        """Whisper may write P I T T as one word, which costs four word errors and no letter."""
        return list("".join(words(text)))

    tools: dict[str, Tool] = {"transcribe": partial(ours, WHISPER, language="en")}
    if not args.alone:
        tools |= {
            "transformers' pipeline": pipeline,
            "faster-whisper": faster_whisper(folder / "ct2"),
        }
    rows = (
        [
            name,
            *(
                cell
                for each in (files, [joined])
                for cell in scored(tool, each, references, words, letters)
            ),
        ]
        for name, tool in tools.items()
    )
    print_table(
        WHISPER, ["", "files: WER", "CER", "seconds", "joined: WER", "CER", "seconds"], rows
    )


def silence(args: argparse.Namespace, folder: Path) -> None:
    draws, time = np.random.default_rng(0), np.arange(40 * RATE) / RATE
    hum = sum(np.sin(2 * np.pi * 50 * n * time) / n for n in (1, 2, 3))
    sounds: dict[str, Any] = {"zeros": 0 * time, "hiss": draws.normal(size=len(time)), "hum": hum}
    groups: dict[str, list[Path]] = {name: [] for name in sounds}
    for name, sound in sounds.items():
        for seconds, level in product((1, 10, 40), (HISS, 0.1)):
            groups[name].append(path := folder / f"{name}-{seconds}-{level}.wav")
            soundfile.write(path, level * sound[: seconds * RATE], RATE)
    groups["FSDD's test clips"] = sorted(args.fsdd.glob("*_[0-4].wav"))
    rows = (
        [name, len(f), sum(map(bool, ours(WHISPER, f, language="en")))]
        for name, f in groups.items()
    )
    print_table(WHISPER, ["", "files", "with a text"], rows)


def wav2vec2(args: argparse.Namespace, _: Path) -> None:
    files, references = an4(args)

    def rows() -> Iterator[list[str]]:
        for model in WAV2VEC2, *args.model:
            tools = (partial(ours, model, max_batch_seconds=size) for size in (60, 0.01))
            yield [
                model,
                *(c for tool in tools for c in scored(tool, files, references, str.split)),
            ]

    print_table("AN4", ["", "WER in batches", "seconds", "WER one at a time", "seconds"], rows())


def on_one_recording(model: str, path: Path) -> tuple[str, float, float]:
    start = time.perf_counter()
    return ours(model, [path])[0], time.perf_counter() - start, peak()


def hour(args: argparse.Namespace, folder: Path) -> None:
    """The peak memory of a new process for each --model, on AN4 joined and repeated."""
    clips, rows = [load_audio(file, RATE).numpy() for file in an4(args)[0]], []
    for repeats in 1, 10, 20:
        with av.open(path := folder / f"{repeats}.m4a", "w") as output:
            stream: Any = output.add_stream("aac", RATE, layout="mono")
            for clip in clips * repeats:
                frame = av.AudioFrame.from_ndarray(clip[None], "fltp", "mono")
                frame.rate = RATE
                output.mux(stream.encode(frame))
            output.mux(stream.encode())
        for model in args.model:
            [(text, seconds, megabytes)] = in_new_processes(on_one_recording, [(model, path)])
            minutes = repeats * sum(map(len, clips)) / RATE / 60
            rows.append(
                [model, *(f"{x:.0f}" for x in (minutes, seconds, megabytes)), len(text.split())]
            )
    print_table("One m4a file", ["", "minutes", "seconds", "megabytes", "words"], rows)


def main() -> None:
    sections = {section.__name__: section for section in (whisper, silence, wav2vec2, hour)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("an4", type=Path, help="AN4's folder, which holds etc/ and wav/")
    parser.add_argument("fsdd", type=Path, help="FSDD's recordings")
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--model", nargs="*", default=[], help="more CTC models, such as an export")
    parser.add_argument("--split", choices=("test", "train"), default="test", help="tune on train")
    parser.add_argument("--alone", action="store_true", help="leave out the other tools")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            sections[name](args, Path(folder))


if __name__ == "__main__":
    main()
