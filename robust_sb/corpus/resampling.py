"""Changing the sample rate, at a cost in proportion to the audio."""

import math

import numpy as np
import soxr
import torch
import torchaudio.functional
from torch import Tensor

_LARGEST_TABLE = 2**20


def resample(signal: Tensor, rate: int, new_rate: int) -> Tensor:
    """Resample a 1-D float32 signal.

    SpeechBrain's recipes use torchaudio's filter, and models learn its images and its roll-off:
    from 8 to 16 kHz, soxr's differs by 16 dB in one mel band. But its table grows with the product
    of the reduced rates, so it serves the usual ones, and soxr serves those such as 11,127 Hz.
    """
    if rate == new_rate or len(signal) == 0:
        return signal
    if rate * new_rate // math.gcd(rate, new_rate) ** 2 <= _LARGEST_TABLE:
        return torchaudio.functional.resample(signal, rate, new_rate)
    size = resampled_length(len(signal), rate, new_rate)
    output = soxr.resample(np.pad(signal.numpy(), (0, rate // new_rate + 2)), rate, new_rate)
    return torch.from_numpy(np.pad(output[:size], (0, max(size - len(output), 0))))


def resampled_length(num_samples: int, rate: int, new_rate: int) -> int:
    """The length of ``resample``'s result. Like torchaudio, it rounds to float32 and then up.

    >>> resampled_length(100, 44100, 16000)
    37
    """
    if rate == new_rate:
        return num_samples
    return math.ceil(np.float32(num_samples * new_rate / rate))
