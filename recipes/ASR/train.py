#!/usr/bin/env python3
"""Train, validate and test a Branchformer speech recogniser.

    python train.py hparams/demo.yaml [--name value ...]

The same command resumes a run that was stopped. docs/training.md has the settings.
"""

import importlib
import logging
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import speechbrain as sb
import torch
from hyperpyyaml import load_hyperpyyaml
from speechbrain.utils.distributed import ddp_init_group, if_main_process, run_on_main

from batches import make_loader
from brain import ASR
from data import SPLITS, add_pipelines, read_split, transcripts
from export import claim_destination, export
from model import Recognizer
from robust_sb import min_input_length, preflight
from robust_sb.running.remembering import keep_policy
from robust_sb.running.sharding import prepare_to_exit
from robust_sb.utils.checkpoints import SETTINGS
from robust_sb.utils.hparams import resolve_extends
from tokenizer import load_tokenizer, train_tokenizer

logger = logging.getLogger("train")


def load_hparams(hparams_file: str, overrides: str) -> dict[str, Any]:
    """Build the YAML. A data path under ``recipes/ASR`` is found from any working directory."""
    with open(hparams_file, encoding="utf-8") as file:
        hparams = load_hyperpyyaml(file, overrides)
    for key in ("data_folder", "train_csv", "valid_csv", "test_csv"):
        path = Path(hparams[key])
        if path.is_relative_to("recipes/ASR") and not path.exists():
            hparams[key] = str(Path(__file__).parent / path.relative_to("recipes/ASR"))
    return hparams


def prepare(hparams: dict[str, Any]) -> None:
    """Write the manifests and the tokenizer. One process does this for all."""
    newest = hparams["checkpointer"].find_checkpoint()
    claim_destination(hparams)
    if hparams.get("data_preparation"):
        importlib.import_module(hparams["data_preparation"]).prepare(hparams)
    path = Path(hparams["tokenizer_file"])
    if newest is None:
        texts = list(transcripts(read_split(hparams, "train"), hparams["text_key"]).values())
        train_tokenizer(texts, path, hparams["token_type"], hparams["output_neurons"])
        return
    rate = newest.meta.get(SETTINGS, {}).get("sample_rate", hparams["sample_rate"])
    if rate != hparams["sample_rate"]:
        raise ValueError(
            f"The checkpoints' sample_rate was {rate} and is {hparams['sample_rate']}. Go back to "
            "it, or start a new run in another --output_folder."
        )
    if not path.exists():
        raise FileNotFoundError(
            f"There is no {path}, so the checkpoints were trained on other units. Go back to their "
            "token_type and output_neurons, or start a new run in another --output_folder."
        )


def min_duration(hparams: dict[str, Any], split: str, recognizer: Recognizer) -> float:
    """A split's threshold in seconds. ``auto`` is the shortest audio that the model runs."""
    setting = 0 if split == "test" else hparams[f"min_{split}_duration"]
    if setting != "auto":
        return setting
    rate = hparams["sample_rate"]
    example = torch.randn(1, 2 * rate, generator=torch.Generator().manual_seed(0))
    samples = min_input_length(recognizer, example)
    logger.info(
        "min_%s_duration is %g s: the model runs from %d sample(s) up.",
        split,
        samples / rate,
        samples,
    )
    return samples / rate


def show_results(brain: ASR, count: int = 6) -> None:
    """Print transcripts from across the test split, and the WER."""
    names = list(brain.results)
    print(f"\nAll test transcripts are in {brain.hparams.wer_file}. Some of them:")
    for name in names[:: len(names) // count + 1]:
        reference, hypothesis = brain.results[name]
        print(f"  {name!r:<20} said {reference!r:<26} heard {hypothesis!r}")
    print(f"Test WER: {brain.wer.summarize('error_rate'):.2f}% on {len(names)} utterances")
    if not brain.debug:
        example = os.path.relpath(Path(__file__).parent / "demo_corpus" / "example.wav")
        # `make demo` activates no environment.
        beside_python = os.path.relpath(Path(sys.executable).with_name("robust-sb"))
        program = "robust-sb" if shutil.which("robust-sb") else beside_python
        print("To transcribe a file or a folder with this model:")
        print(
            " ", shlex.join([program, "transcribe", str(brain.hparams.pretrained_folder), example])
        )


def main(argv: list[str]) -> ASR:
    """Run the recipe with SpeechBrain's command line, and return the tested Brain."""
    hparams_file, run_opts, overrides = sb.parse_arguments(argv)
    hparams_file, overrides = resolve_extends(hparams_file, overrides)
    if isinstance(run_opts, dict) and not torch.cuda.is_available():
        run_opts["device"] = "cpu"  # Early versions of SpeechBrain assume a GPU.
    ddp_init_group(run_opts)
    hparams = load_hparams(hparams_file, overrides)
    sb.create_experiment_directory(hparams["output_folder"], hparams_file, overrides)
    if not if_main_process():
        logging.disable(logging.WARNING)  # The main process reports for all.

    run_on_main(prepare, args=[hparams])
    hparams["tokenizer"] = load_tokenizer(Path(hparams["tokenizer_file"]))
    recognizer = Recognizer(hparams)
    for split in SPLITS:
        dataset = read_split(hparams, split)
        add_pipelines(dataset, hparams, hparams["tokenizer"])
        hparams[f"{split}_loader"], hparams[f"{split}_filter"] = make_loader(
            dataset, hparams, split, min_duration(hparams, split, recognizer)
        )
    train, valid, test = (hparams[f"{split}_loader"] for split in SPLITS)

    modules, checkpointer = {"recognizer": recognizer}, hparams["checkpointer"]
    brain = ASR(modules, hparams["optimizer"], hparams, run_opts, checkpointer)
    brain.noprogressbar |= not sys.stderr.isatty()
    policy = keep_policy(brain, argv)
    if hparams["preflight"] and not brain.test_only:
        preflight(brain, train, valid, test)
    brain.fit(hparams["epoch_counter"], train, valid)
    if checkpointer.find_checkpoint(min_key="WER") is None:
        raise FileNotFoundError(
            f"{checkpointer.checkpoints_dir} holds no validated checkpoint to test. Train first, "
            "or give the --output_folder of a trained run."
        )
    brain.evaluate(test, min_key="WER")
    if not brain.debug:  # Such a model would replace a real one, or stand in its way.
        run_on_main(export, args=[brain, hparams_file, overrides, policy])
    if if_main_process():
        show_results(brain)
    prepare_to_exit()
    return brain


if __name__ == "__main__":
    main(sys.argv[1:])
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
