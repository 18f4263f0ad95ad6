"""How a model treats padding and short clips, and the file that records it beside its weights."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from speechbrain import Brain
from speechbrain.inference.interfaces import Pretrained
from torch.nn import Module

from robust_sb.core.context import setting
from robust_sb.swap.brain import PreparesBatches, mix_in
from robust_sb.swap.conversion import FALLBACKS, apply_options, check_options, convert
from robust_sb.swap.plan import hparams_of, walk

RECORD = "POLICY.json"
USUAL_RATE = 16000
LONGEST_SILENCE = 60  # Seconds.

T = TypeVar("T")

_COMMAND: "ContextVar[Callable[[Brain], Policy] | None]" = ContextVar("command", default=None)


class PolicyError(ValueError):
    """A recorded policy cannot be read, or cannot be given to this model."""


@dataclass(frozen=True)
class Policy:
    """A run's settings. One that is None is left to the model. ``silence`` is in seconds."""

    fallback: str | None = None
    length_aware: bool | None = None
    silence: float | None = None
    strict: bool | None = None

    def over(self, other: "Policy") -> "Policy":
        """This policy, with ``other``'s settings where it has none."""
        return replace(other, **{k: v for k, v in asdict(self).items() if v is not None})

    def apply(self, model: object, unset: bool | None = False) -> None:
        """Convert a Brain or an interface, and have its short waveforms extended.

        Where neither this nor a layer has ``length_aware``, it is ``unset``: by default, off.
        """
        options = {k: v for k, v in asdict(self).items() if v is not None and k != "silence"}
        apply_options(model, options, unset)
        if isinstance(model, Brain):
            if self.silence:
                mix_in(model, PreparesBatches)
            if isinstance(model, PreparesBatches):
                model._robust_sb_min_samples = self.min_samples(model)
        elif hasattr(model, "_min_samples"):
            model._min_samples = self.min_samples(model)
        elif self.silence:
            raise PolicyError(
                f"The model was trained with clips extended to {self.silence:g} s, which "
                f"{type(model).__name__} cannot do for you. Put robust_sb.PadWithSilence before "
                "its features, and call robust_sb.convert."
            )

    def min_samples(self, model: object) -> int:
        """``silence`` at the model's sample rate."""
        return round(self.silence * sample_rate(model)) if self.silence else 0

    def flags(self, recorded: "Policy") -> list[str]:
        """The options of ``robust-sb run`` that select this policy in place of ``recorded``."""
        flags = ["--length-aware" if self.length_aware else "--no-length-aware"]
        if (fallback := self.fallback or FALLBACKS[0]) != (recorded.fallback or FALLBACKS[0]):
            flags += ["--fallback", fallback]
        if self.silence or recorded.silence:
            flags += ["--silence", f"{self.silence or 0:.8g}"]
        return flags

    def __str__(self) -> str:
        arithmetic = {
            True: "length-aware",
            False: "SpeechBrain's arithmetic",
            None: "length-aware only where the YAML says so",
        }[self.length_aware]
        silence = f", clips extended to {self.silence:g} s" if self.silence else ""
        return f"{arithmetic}, fallback {self.fallback or 'as in the YAML'}{silence}"

    def record(self, folder: Path) -> None:
        """Write this policy into a checkpoint's folder. SpeechBrain ignores the file."""
        settings = {"length_aware": self.length_aware, "fallback": self.fallback}
        text = json.dumps({"version": 1, **settings, "silence": self.silence or 0})
        (folder / RECORD).write_text(text + "\n", encoding="utf-8")

    @staticmethod
    def recorded_in(folder: Path) -> "Policy | None":
        """What ``record`` wrote, or ``None`` if the folder has no record."""
        if not (file := folder / RECORD).is_file():
            return None
        try:
            found = json.loads(file.read_bytes())
            check_options(found)
            if found["version"] != 1 or not 0 <= found["silence"] <= LONGEST_SILENCE:
                raise ValueError("its version or its silence is not one that this release knows")
            return Policy(found["fallback"], found["length_aware"], found["silence"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise PolicyError(
                f"{file} says how the model was trained, and cannot be read ({error!r}). Copy it "
                "from another checkpoint of the run. Or delete it, and give the options yourself."
            ) from error


def convert_as_trained(model: T, checkpoint: str | Path) -> T:
    """``convert`` a model by the policy that a checkpoint's folder records. No weight is loaded.

    A checkpoint with no record was trained with stock's arithmetic.
    """
    if not Path(checkpoint).is_dir() or not any(Path(checkpoint).glob("*.ckpt")):
        raise PolicyError(
            f"{checkpoint} holds no .ckpt file. Give one checkpoint's folder, such as save/CKPT+..."
        )
    policy = Policy.recorded_in(Path(checkpoint)) or Policy()
    policy.apply(convert(model, policy.fallback, policy.length_aware))
    return model


def recorded_with_weights(interface: Pretrained) -> Policy | None:
    """The record in the folder from which an interface's pretrainer took a module's weights."""
    pretrainer: Any = hparams_of(interface).get("pretrainer")
    for name, part in getattr(pretrainer, "loadables", {}).items():
        files = [pretrainer.paths.get(name), Path(pretrainer.collect_in or "", f"{name}.ckpt")]
        for file in files[: 1 + bool(pretrainer.collect_in)] if isinstance(part, Module) else ():
            if isinstance(file, str | Path) and Path(file).is_file():
                for folder in Path(file).parent, Path(file).resolve().parent:
                    if recorded := Policy.recorded_in(folder):
                        return recorded
    return None


def policy_resolved_by(function: Callable[[Brain], Policy]) -> AbstractContextManager[object]:
    """Within this, one of our commands runs a script, and ``function`` gives a Brain its policy."""
    return setting(_COMMAND, function)


def policy_from_command(brain: Brain) -> Policy | None:
    """Have the command give ``brain`` its policy now, and return it. ``None`` under ``python``."""
    function = _COMMAND.get()
    return function(brain) if function else None


def sample_rate(model: object) -> float:
    """The rate that the YAML or the feature extractor names, or else SpeechBrain's usual one."""
    names = ("sample_rate", "sampling_rate")
    rates = [rate for key, rate in hparams_of(model).items() if key.lower() in names]
    rates += [getattr(part, "sample_rate", None) for _, part in walk(model)]
    return next((rate for rate in rates if isinstance(rate, int | float)), USUAL_RATE)
