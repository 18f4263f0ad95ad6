"""How the interfaces get exact lengths from their first module."""

from typing import Any

from torch import Tensor

from robust_sb.core.lengths import to_lengths, to_num_frames
from robust_sb.nnet.containers import LengthsCapableSequential
from robust_sb.swap.following import follow


def needs_exact_lengths(interface: Any, module: Any) -> bool:
    """Whether the interface is length-aware, or ``module`` holds a layer that is."""
    if isinstance(module, LengthsCapableSequential):
        return module.follows_lengths()
    return interface.length_aware


def follow_waveforms(
    module: Any, wavs: Tensor, wav_lens: Tensor, device: Any
) -> tuple[Tensor, Tensor]:
    """Run ``module`` on ``device``, and return its output with exact relative lengths."""
    num_samples = to_num_frames(wav_lens, wavs.size(1), wavs.size(0))
    y, num_frames = follow(module, wavs.to(device).float(), num_samples.to(device))
    return y, to_lengths(num_frames, y.size(1))
