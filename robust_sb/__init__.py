"""Drop-in SpeechBrain modules for short utterances."""

import robust_sb._catalogue  # noqa: F401
from robust_sb.conversion import convert, plan_conversion
from robust_sb.dataio.sampler import MinLengthSampler
from robust_sb.dry_run import preflight
from robust_sb.errors import InputTooShortError
from robust_sb.lobes.models.convolution import ConvolutionalSpatialGatingUnit
from robust_sb.min_length import min_input_length
from robust_sb.nnet.CNN import Conv1d, Conv2d
from robust_sb.silence import PadWithSilence

__all__ = [
    "Conv1d",
    "Conv2d",
    "ConvolutionalSpatialGatingUnit",
    "InputTooShortError",
    "MinLengthSampler",
    "PadWithSilence",
    "convert",
    "min_input_length",
    "plan_conversion",
    "preflight",
]
