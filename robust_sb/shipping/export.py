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

from robust_sb.audit.trial import without_rounding
from robust_sb.check.hparams import Hparams
from robust_sb.core.context import muted, patched
from robust_sb.core.diagnosis import describe, tensors_in
from robust_sb.corpus.loaders import innermost
from robust_sb.inference import ASR, classifiers
from robust_sb.ragged.tensor import plain
from robust_sb.running.compare.trials import Utterances, alone_and_in_own_batches
from robust_sb.running.script import say
from robust_sb.running.trained import Trained, with_trained_brain
from robust_sb.shipping.chain import Chain, ExportError, chain_of, is_close, title_of
from robust_sb.shipping.folder import HYPERPARAMS, Recipe
from robust_sb.shipping.interface import plan_for
from robust_sb.shipping.watching import trace
from robust_sb.swap.policy import RECORD, Policy, sample_rate

PROOFS = 20  # Validation utterances.


def export(script: Path, arguments: Sequence[str], folder: Path, overwrite: bool = False) -> str:
    """``robust-sb export``. Returns the name of the interface that loads the folder."""
    if folder.exists() and (not folder.is_dir() or run_folder_of(folder)):
        raise ExportError(f"{folder} is a file, or a run's own folder. Name a new folder.")
    if not overwrite and any(folder.glob("*")):
        raise ExportError(f"{folder} is not empty. Name another folder, or add --overwrite.")
    folder = folder.absolute()  # The script may change the working directory.

    def work(run: Trained) -> str:
        brain, (path, _, overrides) = run.brain, sb.parse_arguments(run.arguments)
        (policy := brain.recorded_policy or Policy()).apply(brain)
        say(f"Weights: {brain.loaded_checkpoint}")
        interface = export_brain(brain, run.loader, path, overrides, policy, folder)
        if not policy.length_aware and (said := alone_and_in_own_batches(*run[:3])):
            say(f"{said} It has learnt from its padding. Train it under robust-sb run.")
        return interface

    return with_trained_brain(script, arguments, work, as_tested=True)


def export_brain(
    brain: sb.Brain, loader: Any, hparams_file: str, overrides: str, policy: Policy, folder: Path
) -> str:
    """Export a Brain that has the weights of its test. ``loader`` has the utterances of the proof.

    Files of the same names in ``folder`` are replaced, and only once the proof has passed. Returns
    the name of the interface that loads it. Raises ``ExportError``.
    """
    recipe = Recipe(brain, Hparams(hparams_file, overrides))
    chains = _chains(copy.copy(brain), innermost(loader), recipe)  # Its metrics are started anew.
    plan = plan_for(chains[0], recipe.paths, policy, policy.min_samples(brain))
    kind = getattr(ASR, plan.interface, classifiers.EncoderClassifier)
    nearest = next(parent for parent in folder.absolute().parents if parent.is_dir())
    with tempfile.TemporaryDirectory(dir=nearest, prefix=".export") as scratch:
        (draft := Path(scratch, "model")).mkdir()
        recipe.write(plan, chains[0].rate, policy, draft)
        if policy != Policy():
            policy.record(draft)
        options = {"savedir": Path(scratch, "links"), "run_opts": {"device": str(brain.device)}}
        with muted(), without_rounding(set()), patched(sys, dont_write_bytecode=True):
            try:
                fault = _first_mismatch(kind.from_hparams(str(draft), **options), chains)
            except Exception as error:  # The YAML may name any code.
                fault = f"The folder fails where the recipe runs. {describe(error)}"
        if fault:
            raise ExportError(fault)
        (folder / RECORD).unlink(missing_ok=True)
        shutil.copytree(draft, folder, copy_function=shutil.move, dirs_exist_ok=True)
    say(f"The folder gives the recipe's own results on {len(chains)} validation utterances.")
    return plan.interface


def run_folder_of(path: Path) -> Path | None:
    """The run's output folder, if ``path`` is that, its checkpoints' folder or a checkpoint."""
    if not any(
        any(path.glob(name)) for name in (METAFNAME, f"{CKPT_PREFIX}*", f"*/{CKPT_PREFIX}*")
    ):
        return None
    nearby = (Path(os.path.normpath(path / up)) for up in ("", "..", "../.."))
    return next((folder for folder in nearby if (folder / HYPERPARAMS).is_file()), path)


def _chains(brain: sb.Brain, loader: Any, recipe: Recipe) -> list[Chain]:
    """Trace a sample of utterances. The longest, the least likely special case, comes first."""
    brain.on_stage_start(sb.Stage.TEST, None)
    brain.modules.eval()
    with muted():  # The run has named its bad audio.
        sample, rate = Utterances(loader, PROOFS, None), round(sample_rate(brain))
    rows = sorted(
        zip(sample.sizes, sample.indices, sample.examples, strict=True), key=lambda r: -r[0]
    )
    indices = [i for _, i, row in rows if all(x.numel() for x in tensors_in(row))] or sample.indices
    chains = [chain_of(trace(brain, loader, index, recipe.paths), rate) for index in indices]
    if len(rates := sorted({chain.rate for chain in chains})) > 1:
        raise ExportError(f"The model hears files at {rates} Hz. Resample them to one rate.")
    # Weights that are trained and in no checkpoint would be shipped as they were first drawn.
    optimizers = (getattr(brain, "optimizers_dict", None) or {}).values()
    lost = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    lost -= {p for m in recipe.kept if isinstance(m, torch.nn.Module) for p in m.parameters()}
    for event in (link.event for link in chains[0].links if id(link.event.target) in recipe.paths):
        if any(p.requires_grad and p in lost for p in event.target.parameters()):
            raise ExportError(
                f"The checkpoints hold no weights of {title_of(event)}, which the recipe trains. "
                "Add it to the checkpointer's recoverables, and train again."
            )
    return chains


@torch.no_grad()
def _first_mismatch(model: Any, chains: list[Chain]) -> str | None:
    """Try each utterance alone, and then in batches if the model is length-aware."""
    count = -(-len(chains) // 4) * model.length_aware
    for batch in *([chain] for chain in chains), *(chains[i::count] for i in range(count)):
        wavs, is_classifier = batch_pad_right([c.wav for c in batch]), batch[0].search is None
        outputs = model.classify_batch(*wavs)[0] if is_classifier else model.encode_batch(*wavs)
        texts = [""] * len(batch) if is_classifier else model.transcribe_batch(*wavs)[0]
        for chain, output, text in zip(batch, plain(outputs), texts, strict=True):
            wanted, words = chain.links[-1].y[0], chain.words
            start = f"For {chain.name}{' in a batch' * (len(batch) > 1)}, the folder and the recipe"
            if not is_close(
                output.view_as(wanted) if is_classifier else output[: len(wanted)], wanted
            ):
                return f"{start} part {_first_difference(model, chain)}."
            # A recipe that scores characters may keep the spaces or leave them out.
            if words not in (text.split(), list(text), list(text.replace(" ", ""))):
                return (
                    f"{start} part after the encoder: it gives {text!r}, and the recipe scores "
                    f"{' '.join(words)!r}. The script rescores or edits what its searcher finds."
                )
    return None


def _first_difference(model: Any, chain: Chain) -> str:
    """Name the first of the recipe's calls whose output no layer of the folder gives."""
    outputs: list[Any] = []
    for layer in model.mods.modules():
        layer.register_forward_hook(lambda *call: outputs.extend(tensors_in(plain(call[-1]))))
    model(chain.wav[None], torch.ones(1))
    for link in chain.links:
        if not any(is_close(y, link.y) for y in outputs):
            return (
                f"at {title_of(link.event)}. The script changes it after the YAML has built it, "
                "calls it in a way that depends on the audio, or leaves it in training mode"
            )
    return "on the padding. robust-sb run --dry-run names the layer"
