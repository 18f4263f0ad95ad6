"""Text to speech, in which each text of a batch gets the spectrogram that it gets alone."""

from functools import partial
from typing import Any

from speechbrain.inference import TTS as stock
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.ragged.relative import with_frames
from robust_sb.ragged.tensor import plain
from robust_sb.swap import auditing
from robust_sb.swap.interface import Interface
from robust_sb.swap.registry import drop_in


class _Tacotron(Interface):
    """Its decoder goes on until the last row has ended, so the texts run one after another."""

    def _configure(self, fallback: str, length_aware: bool) -> None:
        super()._configure(fallback, length_aware)
        if getattr(vars(self).get("infer"), "func", None) is not _infer:
            self.infer = partial(_infer, self, self.infer)  # type: ignore[has-type]


def _infer(interface: Any, infer: Any, tokens: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """``others`` have a row for each text, and the last holds the numbers of tokens."""
    if not interface.length_aware or len(tokens) == 1:
        return infer(tokens, *others)
    ragged = with_frames(tokens, Frames(others[-1].cpu()))
    return plain(auditing.ByRow(infer).run(auditing.Arguments((ragged, *others), {})))


@drop_in
class Tacotron2(_Tacotron, stock.Tacotron2):
    """Tacotron 2. Its dropout stays on in inference, so equal results need equal draws."""


@drop_in
class MSTacotron2(_Tacotron, stock.MSTacotron2):
    """Tacotron 2 for several speakers, whose dropout also stays on in inference."""


@drop_in
class FastSpeech2(Interface, stock.FastSpeech2):
    """SpeechBrain's ``FastSpeech2``, with ``fallback`` and ``length_aware``."""

    _in_hparams = ("model",)


@drop_in
class FastSpeech2InternalAlignment(Interface, stock.FastSpeech2InternalAlignment):
    """SpeechBrain's ``FastSpeech2InternalAlignment``, with ``fallback`` and ``length_aware``."""

    _in_hparams = ("model",)
