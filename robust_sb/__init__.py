"""Drop-in SpeechBrain modules for short utterances."""

from robust_sb.compat import stored, upstream

__version__ = "0.2.0"

with upstream.explaining_imports():
    from robust_sb.check.min_length import min_input_length
    from robust_sb.check.preflight import preflight
    from robust_sb.core.diagnosis import InputTooShortError
    from robust_sb.dataio.sampler import MinLengthSampler
    from robust_sb.lobes.models.convolution import ConvolutionalSpatialGatingUnit
    from robust_sb.nnet.CNN import Conv1d, Conv2d
    from robust_sb.ragged.notices import InexactError
    from robust_sb.ragged.relative import carry, lengths_of
    from robust_sb.shipping.parts import Call, Labels, beside
    from robust_sb.shipping.transcribe import transcribe
    from robust_sb.swap import registry
    from robust_sb.swap.conversion import convert, plan_conversion
    from robust_sb.swap.entry import forward_with_lengths
    from robust_sb.swap.policy import convert_as_trained
    from robust_sb.swap.silence import PadWithSilence

    registry.load()
    stored.install_pickled_modules()

__all__ = [name for name, value in globals().items() if callable(value)]
