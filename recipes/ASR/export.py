"""Exports the tested model, and never over the only copy of a better one or of another run's."""

import filecmp
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robust_sb.shipping.export import export_brain
from robust_sb.swap.policy import Policy
from robust_sb.utils.checkpoints import RUN

logger = logging.getLogger(__name__)

ORIGIN = "origin.json"


def claim_destination(hparams: Mapping[str, Any]) -> None:
    """Before training, raise ``FileExistsError`` if the export's folder holds another run's."""
    folder, checkpointer = Path(hparams["pretrained_folder"]), hparams["checkpointer"]
    if not (folder / "model.ckpt").exists():
        return
    newest, origin = checkpointer.find_checkpoint(), _origin(folder)
    if newest is None or (origin and origin[RUN] != newest.meta.get(RUN)):
        raise FileExistsError(
            f"{folder} holds the model of a run whose checkpoints are not in "
            f"{checkpointer.checkpoints_dir}, and this run would replace it. Move that folder "
            "away, or give another --output_folder or --pretrained_folder."
        )
    if not origin:  # The first release's recipe records none, so go by the weights.
        for checkpoint in checkpointer.find_checkpoints(min_key="WER"):
            if filecmp.cmp(checkpoint.paramfiles["model"], folder / "model.ckpt", shallow=False):
                _set_origin(folder, checkpoint.meta)


def export(brain: Any, hparams_file: str, overrides: str, policy: Policy) -> None:
    """Write the folder that ``robust-sb export`` would, from the Brain that was just tested."""
    hparams = vars(brain.hparams)
    folder = Path(hparams["pretrained_folder"])
    best, origin = hparams["checkpointer"].find_checkpoint(min_key="WER").meta, _origin(folder)
    is_outdone = origin and origin[RUN] == best.get(RUN) and origin["WER"] >= best["WER"]
    if (folder / "model.ckpt").exists() and not is_outdone:
        logger.warning(
            "%s is kept as it is, since it may be the only copy of a better model or of another "
            "run's. Move it away and run again to export the model that was just tested.",
            folder,
        )
        return
    export_brain(brain, hparams["valid_loader"], hparams_file, overrides, policy, folder)
    _set_origin(folder, best)


def _origin(folder: Path) -> dict[str, Any]:
    """The run that an export is from, and its validation WER. Empty if it does not say."""
    try:
        return json.loads((folder / ORIGIN).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def _set_origin(folder: Path, meta: Mapping[str, Any]) -> None:
    origin = json.dumps({RUN: meta.get(RUN), "WER": meta["WER"]})
    (folder / ORIGIN).write_text(origin, encoding="utf-8")
