"""Time ``robust-sb check`` and the samplers on large corpora, and print a Markdown table.

    python benchmarks/data.py

Each check is a fresh process, timed from start to exit, on the full-size stock Branchformer. The
corpus is written to a temporary folder (about 0.7 GB), so its files are in the page cache.
"""

import argparse
import json
import os
import random
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SAMPLE_RATE = 16000
HPARAMS = """\
compute_features: !new:speechbrain.lobes.features.Fbank {n_mels: 80}
normalize: !new:speechbrain.processing.features.InputNormalization
CNN: !new:speechbrain.lobes.models.convolution.ConvolutionFrontEnd
    input_shape: (8, 10, 80)
    num_blocks: 2
    num_layers_per_block: 1
    out_channels: (64, 32)
    kernel_sizes: (3, 3)
    strides: (2, 2)
    residuals: (False, False)
Transformer: !new:speechbrain.lobes.models.transformer.TransformerASR.TransformerASR
    input_size: 640
    tgt_vocab: 5000
    d_model: 512
    num_encoder_layers: 18
    num_decoder_layers: 6
    encoder_module: branchformer
    csgu_linear_units: 3072
    attention_type: RelPosMHAXL
    normalize_before: True
    causal: False
"""


def write_silence(path: Path, samples: int) -> None:
    """Write a 16-bit WAV file as a sparse file, so that it takes one block of disk."""
    size = 2 * samples
    layout = (16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16)
    with path.open("wb") as file:
        file.write(b"RIFF" + struct.pack("<I", 36 + size) + b"WAVEfmt ")
        file.write(struct.pack("<IHHIIHH", *layout) + b"data" + struct.pack("<I", size))
        file.truncate(44 + size)


def write_corpus(folder: Path, count: int, with_audio: bool) -> int:
    """Write utterances of 0.2 to 10 s, and return how many are under the model's 0.6 s."""
    rng, short = random.Random(0), 0
    with (folder / "data.csv").open("w") as manifest:
        manifest.write("ID,duration,wav,spk_id,wrd\n")
        for n in range(count):
            samples = rng.randint(SAMPLE_RATE // 5, 10 * SAMPLE_RATE)
            short += samples < 9600
            text = " ".join(["word"] * (1 + 2 * samples // SAMPLE_RATE))
            manifest.write(f"u{n},{samples / SAMPLE_RATE},$data_root/{n}.wav,s{n % 99},{text}\n")
            if with_audio:
                write_silence(folder / f"{n}.wav", samples)
    return short


def time_check(folder: Path, count: int, with_audio: bool) -> None:
    short = write_corpus(folder, count, with_audio)
    command = [sys.executable, "-m", "robust_sb", "check", str(folder / "hparams.yaml"), "--json"]
    command += ["--manifest", str(folder / "data.csv"), "--replace", f"data_root={folder}"]
    command += ["--tokenizer", "char", *([] if with_audio else ["--no-audio"])]
    with (folder / "report.json").open("w+") as output:
        start = time.perf_counter()
        _, _, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        found = sum(finding["kind"] == "too_short" for finding in json.load(output)["findings"])
    if found != short:
        raise RuntimeError(f"check found {found} short utterances where there are {short}.")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    name = "`check`, reading every header" if with_audio else "`check --no-audio`"
    cpu = usage.ru_utime + usage.ru_stime
    print(f"| {name} | {count:,} | {seconds:.1f} | {cpu:.1f} | {megabytes:,.0f} |", flush=True)


def time_samplers(count: int) -> None:
    # Imported only now: a child's peak memory starts from that of the process that forks it.
    from speechbrain.dataio.dataset import DynamicItemDataset

    from robust_sb.dataio.sampler import DynamicBatchSampler, MinLengthSampler

    rng = random.Random(0)
    data = DynamicItemDataset({f"u{n}": {"duration": rng.uniform(0.2, 10)} for n in range(count)})
    samplers: dict[str, Callable[[], Any]] = {
        "MinLengthSampler": lambda: MinLengthSampler(data, 0.6, shuffle=True),
        "DynamicBatchSampler": lambda: DynamicBatchSampler(data, 500, 200, min_length=0.6),
    }
    for name, make in samplers.items():
        start, start_cpu = time.perf_counter(), time.process_time()
        list(make())
        seconds, cpu = time.perf_counter() - start, time.process_time() - start_cpu
        print(f"| `{name}`, built and iterated | {count:,} | {seconds:.1f} | {cpu:.1f} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--utterances", type=int, default=128_000, help="the base corpus size")
    parser.add_argument("--sampler-items", type=int, default=1_000_000)
    args = parser.parse_args()
    print("| Task | Utterances | Seconds | CPU seconds | Peak memory (MB) |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "hparams.yaml").write_text(HPARAMS)
        time_check(folder, args.utterances, with_audio=True)
        for factor in (1, 5, 10):
            time_check(folder, factor * args.utterances, with_audio=False)
    time_samplers(args.sampler_items)


if __name__ == "__main__":
    main()
