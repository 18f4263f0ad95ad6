"""Make a trained Brain into a folder for ``from_hparams``, and prove it before it is kept."""

import copy
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import speechbrain as sb
import torch
from speechbrain.utils.checkpoints import CKPT_PREFIX, METAFNAME
from speechbrain.utils.data_utils import batch_pad_right
from torch.nn import Module

from robust_sb.audit.trial import without_rounding
from robust_sb.check.hparams import Hparams
from robust_sb.core.context import muted, patched
from robust_sb.core.diagnosis import describe, tensors_in
from robust_sb.corpus.loaders import innermost
from robust_sb.inference.ASR import EncoderASR, EncoderDecoderASR
from robust_sb.inference.classifiers import EncoderClassifier
from robust_sb.ragged.tensor import plain
from robust_sb.running.compare.trials import Utterances, alone_and_in_own_batches
from robust_sb.running.script import say
from robust_sb.running.trained import Trained, with_trained_brain
from robust_sb.shipping.chain import Chain, ExportError, chain_of, is_close, title_of
from robust_sb.shipping.folder import HYPERPARAMS, Writer, paths_of
from robust_sb.shipping.watching import trace
from robust_sb.swap.policy import RECORD, Policy, sample_rate

PROOFS = 20  # Validation utterances.
_LEAST = 200  # Samples. Below this, an utterance is empty or nearly so.
INTERFACES: dict[str, Any] = {
    k.__name__: k for k in (EncoderASR, EncoderDecoderASR, EncoderClassifier)
}


def export(script: Path, arguments: Sequence[str], folder: Path, overwrite: bool = False) -> str:
    """``robust-sb export``. Returns the name of the interface that loads the folder."""
    if folder.exists() and (not folder.is_dir() or run_folder_of(folder)):
        raise ExportError(f"{folder} is a file, or a run's own folder. Name a new folder.")
    if not overwrite and any(folder.glob("*")):
        raise ExportError(f"{folder} is not empty. Name another folder, or add --overwrite.")
    folder = folder.absolute()  # The script may change the working directory.

    def work(run: Trained) -> str:
        recorded, (path, _, overrides) = (
            run.brain.recorded_policy,
            sb.parse_arguments(run.arguments),
        )
        (recorded or Policy()).apply(run.brain)
        interface = export_brain(run.brain, run.loader, path, overrides, recorded, folder)
        say(f"The weights are from {run.brain.loaded_checkpoint}.")
        is_aware = recorded and recorded.length_aware
        if not is_aware and (loss := alone_and_in_own_batches(run.brain, run.loader, run.keys)):
            say(f"{loss} It has learnt from its padding. Train it under robust-sb run.")
        return interface

    return with_trained_brain(script, arguments, work, as_tested=True)


def export_brain(
    brain: Any, loader: Any, hparams_file: str, overrides: str, policy: Policy | None, folder: Path
) -> str:
    """Export a Brain that has the weights of its test. ``loader`` has the utterances of the proof.

    Files of the same names in ``folder`` are replaced, and only once the proof has passed. Returns
    the name of the interface that loads it. Raises ``ExportError``.
    """
    loader = innermost(loader)
    brain, paths = copy.copy(brain), paths_of(brain)  # Its metrics are started anew.
    brain.on_stage_start(sb.Stage.TEST, None)
    brain.modules.eval()
    with muted():  # The run has named its bad audio.
        utterances, rate = Utterances(loader, PROOFS, None), round(sample_rate(brain))
    # The folder is written from the longest, whose calls are the least likely to be a special case.
    ranked = sorted(zip(utterances.sizes, utterances.indices, strict=True), reverse=True)
    traces = (
        trace(brain, loader, i, paths) for size, i in ranked if size >= min(_LEAST, ranked[0][0])
    )
    chains = [chain_of(each, rate) for each in traces]
    _require_saved_weights(brain, chains[0])
    if len(rates := {chain.rate for chain in chains}) > 1:
        raise ExportError(
            f"The model hears files at {sorted(rates)} Hz. Resample them to one rate."
        )
    nearest = next(parent for parent in folder.absolute().parents if parent.is_dir())
    with tempfile.TemporaryDirectory(dir=nearest, prefix=".export") as scratch:
        (draft := Path(scratch, "model")).mkdir()
        interface = Writer(brain, Hparams(hparams_file, overrides), policy, draft).write(chains)
        with (
            muted(),
            torch.no_grad(),
            without_rounding(set()),
            patched(sys, dont_write_bytecode=True),
        ):
            try:
                options = {
                    "savedir": Path(scratch, "links"),
                    "run_opts": {"device": str(brain.device)},
                }
                _prove(INTERFACES[interface].from_hparams(str(draft), **options), chains)
            except ExportError:
                raise
            except Exception as error:
                raise ExportError(
                    f"The folder fails where the recipe runs. {describe(error)}"
                ) from error
        (folder / RECORD).unlink(missing_ok=True)
        shutil.copytree(draft, folder, copy_function=shutil.move, dirs_exist_ok=True)
    say(
        f"The folder gives the recipe's own result for each of {len(chains)} validation utterances."
    )
    return interface


def run_folder_of(path: Path) -> Path | None:
    """The run's output folder, if ``path`` is that, its checkpoints' folder or a checkpoint."""
    patterns = (METAFNAME, f"{CKPT_PREFIX}*", f"*/{CKPT_PREFIX}*")
    if not any(any(path.glob(pattern)) for pattern in patterns):
        return None
    nearby = (Path(os.path.normpath(path / up)) for up in ("", "..", "../.."))
    return next((folder for folder in nearby if (folder / HYPERPARAMS).is_file()), path)


def _require_saved_weights(brain: Any, chain: Chain) -> None:
    """Weights that are trained and in no checkpoint would be shipped as they were first drawn."""
    kept = (part for part in brain.checkpointer.recoverables.values() if isinstance(part, Module))
    optimizers = (getattr(brain, "optimizers_dict", None) or {}).values()
    lost = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    lost -= {p for part in kept for p in part.parameters()}
    for event in (link.event for link in chain.links if isinstance(link.event.target, Module)):
        if any(p.requires_grad and p in lost for p in event.target.parameters()):
            raise ExportError(
                f"The checkpoints hold no weights of {title_of(event)}, which the recipe trains. "
                "Add it to the checkpointer's recoverables, and train again."
            )


def _prove(model: Any, chains: list[Chain]) -> None:
    """Each utterance gets the recipe's result alone, and in a batch if it is length-aware."""
    batches = [[chain] for chain in chains]
    batches += [chains[i::3] for i in range(3) if model.length_aware and len(chains[i::3]) > 1]
    batches += [chains] if model.length_aware and 1 < len(chains) < 4 else []
    for batch in batches:
        wavs, lengths = batch_pad_right([chain.wav for chain in batch])
        is_classifier = batch[0].search is None
        outputs = (
            model.classify_batch(wavs, lengths)[0]
            if is_classifier
            else model.encode_batch(wavs, lengths)
        )
        texts = [""] * len(batch) if is_classifier else model.transcribe_batch(wavs, lengths)[0]
        for chain, output, text in zip(batch, plain(outputs), texts, strict=True):
            wanted, where = chain.links[-1].y[0], "alone" if len(batch) == 1 else "in a batch"
            output = output.view_as(wanted) if is_classifier else output[: len(wanted)]
            if not is_close(output, wanted):
                place = _parting(model, chain) if len(batch) == 1 else "on their padding"
                raise ExportError(
                    f"For {chain.name} {where}, the folder and the recipe part {place}."
                )
            if not _is_scored_as(text, chain.words or []):
                raise ExportError(
                    f"For {chain.name} {where}, the folder and the recipe part after the encoder: "
                    f"it gives {text!r}, and the recipe scores {' '.join(chain.words or [])!r}. "
                    "The script rescores or edits what its searcher finds."
                )


def _is_scored_as(text: str, words: list[str]) -> bool:
    """A recipe that scores characters may keep the spaces or leave them out."""
    is_by_character = all(len(word) == 1 for word in words)
    return text.split() == words or (
        is_by_character and text.replace(" ", "") == "".join(words).replace(" ", "")
    )


def _parting(model: Any, chain: Chain) -> str:
    """Name the first of the recipe's calls whose output no layer of the folder gives."""
    outputs: list[Any] = []
    for layer in model.mods.modules():
        layer.register_forward_hook(lambda *call: outputs.extend(tensors_in(plain(call[-1]))))
    model(chain.wav[None], torch.ones(1))
    lost = (link for link in chain.links if not any(is_close(y, link.y) for y in outputs))
    return (
        f"at {title_of(next(lost, chain.links[-1]).event)}. The script changes it after the YAML "
        "has built it, calls it in a way that depends on the audio, or leaves it in training mode"
    )
