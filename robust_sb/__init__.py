"""Drop-in SpeechBrain modules for short utterances. Each name loads when it is first used."""

from robust_sb.compat.lazy import lazy as _lazy
from robust_sb.compat.stored import install_pickled_modules as _install_pickled_modules

__version__ = "0.3.0"

_HOMES = {
    "check.min_length": "min_input_length",
    "check.preflight": "preflight",
    "core.diagnosis": "InputTooShortError",
    "dataio.sampler": "MinLengthSampler",
    "lobes.models.convolution": "ConvolutionalSpatialGatingUnit",
    "nnet.CNN": "Conv1d Conv2d",
    "ragged.notices": "InexactError",
    "ragged.relative": "carry lengths_of",
    "shipping.parts": "Call Labels beside",
    "shipping.transcribe": "transcribe",
    "swap.conversion": "convert plan_conversion",
    "swap.entry": "forward_with_lengths",
    "swap.policy": "convert_as_trained",
    "swap.silence": "PadWithSilence",
}
__all__ = " ".join(_HOMES.values()).split()
__getattr__ = _lazy(__name__, _HOMES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_install_pickled_modules()
