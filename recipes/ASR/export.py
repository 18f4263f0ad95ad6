"""Writes a trained model to a folder that SpeechBrain's ``from_hparams`` loads."""

import filecmp
import io
import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hyperpyyaml import resolve_references
from ruamel.yaml import YAML
from speechbrain.utils.checkpoints import DEFAULT_SAVE_HOOKS, get_default_hook

from robust_sb.swap.policy import Policy
from robust_sb.utils.checkpoints import RUN

logger = logging.getLogger(__name__)

ORIGIN = "origin.json"
TEMPLATES = Path(__file__).parent / "inference"
STOCK_CONTAINER = "encoder: !new:speechbrain.nnet.containers.LengthsCapableSequential\n"
KEPT = (
    "sample_rate",
    "blank_index",
    "compute_features",
    "normalize",
    "CNN",
    "Transformer",
    "ctc_lin",
    "seq_lin",
    "model",
    "test_search",
)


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


def export(hparams: Mapping[str, Any], hparams_file: str, overrides: str, policy: Policy) -> None:
    """Save the weights, the tokenizer, the YAML's layers and the policy of the test."""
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
    folder.mkdir(parents=True, exist_ok=True)
    _set_origin(folder, best)
    policy.record(folder)
    shutil.copyfile(hparams["tokenizer_file"], folder / "tokenizer.ckpt")
    for name in ("model", "normalize"):
        get_default_hook(hparams[name], DEFAULT_SAVE_HOOKS)(hparams[name], folder / f"{name}.ckpt")

    yaml, layers = YAML(), io.StringIO()
    with open(hparams_file, encoding="utf-8") as file:
        resolved = yaml.load(resolve_references(file, overrides))
    yaml.dump({key: _uncommented(resolved[key]) for key in KEPT if key in resolved}, layers)
    template = TEMPLATES / ("joint.yaml" if "seq_lin" in hparams else "ctc.yaml")
    text = f"{layers.getvalue()}\n{template.read_text(encoding='utf-8')}"
    text = _with_policy(text, policy, hparams)
    (folder / "hyperparams.yaml").write_text(text, encoding="utf-8")


def _with_policy(text: str, policy: Policy, hparams: Mapping[str, Any]) -> str:
    """Have SpeechBrain's own interfaces treat a batch as the test stage did."""
    has_ours = "!new:robust_sb." in text
    container = "encoder: !new:robust_sb.nnet.containers.LengthsCapableSequential\n"
    if policy.length_aware:
        container += "    length_aware: carry\n"
        text = text.replace("!name:speechbrain.decoders.ctc_", "!name:robust_sb.decoders.ctc_")
    if policy.silence:
        samples = round(policy.silence * hparams["sample_rate"])
        container += f"    silence: !new:robust_sb.PadWithSilence [{samples}]\n"
    if policy.length_aware or policy.silence:
        text = text.replace(STOCK_CONTAINER, container)
    # Flags or the checkpoints may have set other values than the layers have in the YAML.
    written = hparams if has_ours else {"length_aware": False, "fallback": "zeros"}
    settings = {"length_aware": policy.length_aware, "fallback": policy.fallback}
    lines = [f"    {k}: {v}\n" for k, v in settings.items() if v not in (None, written.get(k))]
    if lines:
        text += "\npolicy: !apply:robust_sb.convert\n    model: !ref <modules>\n" + "".join(lines)
    return text


def _origin(folder: Path) -> dict[str, Any]:
    """The run that an export is from, and its validation WER. Empty if it does not say."""
    try:
        return json.loads((folder / ORIGIN).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def _set_origin(folder: Path, meta: Mapping[str, Any]) -> None:
    origin = json.dumps({RUN: meta.get(RUN), "WER": meta["WER"]})
    (folder / ORIGIN).write_text(origin, encoding="utf-8")


def _uncommented(node: Any) -> Any:
    """Drop a node's comments, which the parser attaches to the entry before them."""
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            _uncommented(child)
        if hasattr(node, "ca"):
            node.ca.items.clear()
    return node
