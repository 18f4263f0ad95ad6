"""Voice activity detection for clips and segments of any length, and for files with no speech."""

from pathlib import Path
from typing import Any

import torch
from speechbrain.inference.VAD import VAD as Stock
from torch import Tensor

from robust_sb.swap.interface import Interface
from robust_sb.swap.registry import drop_in


@drop_in
class VAD(Interface, Stock):
    """SpeechBrain's ``VAD``, with ``fallback`` and ``length_aware``."""

    def get_speech_prob_chunk(self, wavs: Tensor, wav_lens: Tensor | None = None) -> Tensor:
        wavs = wavs.unsqueeze(0) if wavs.dim() == 1 else wavs
        return self._with_carried_lengths(super().get_speech_prob_chunk, wavs, wav_lens)

    def get_boundaries(self, prob_th: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """As stock. A file shorter than one frame has no segments."""
        if prob_th.size(1) == 0:
            self._warn_once("no frames", "got less than one frame, in which it finds no speech.")
            prob_th = prob_th.new_zeros(len(prob_th), 1, prob_th.size(2))
        return super().get_boundaries(prob_th, *args, **kwargs)

    def energy_VAD(self, audio_file: Any, boundaries: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """As stock. It drops a segment of under two frames, whose energy has no deviation."""
        least = 2 * int(self.time_resolution * self.sample_rate)
        boundaries = self._without_short(boundaries, audio_file, least)
        return super().energy_VAD(audio_file, boundaries, *args, **kwargs)

    def double_check_speech_segments(
        self, boundaries: Tensor, audio_file: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        """As stock. It drops a segment that holds no sample."""
        boundaries = self._without_short(boundaries, audio_file, 1)
        return super().double_check_speech_segments(boundaries, audio_file, *args, **kwargs)

    def save_boundaries(
        self,
        boundaries: Tensor,
        save_path: Any = None,
        print_boundaries: bool = True,
        audio_file: Any = None,
    ) -> None:
        """As stock. A file with no speech is one segment of ``NON_SPEECH``."""
        if len(boundaries) or audio_file is None:
            return super().save_boundaries(boundaries, save_path, print_boundaries, audio_file)
        rate, samples = self._get_audio_info(audio_file)
        line = f"segment_001  0.00  {samples / rate:.2f} NON_SPEECH"
        if print_boundaries:
            print(line)
        if save_path is not None:
            Path(save_path).write_text(line + "\n", encoding="utf-8")

    def _without_short(self, boundaries: Tensor, audio_file: Any, least: int) -> Tensor:
        """The segments, in seconds, of which the file holds at least ``least`` samples."""
        rate, samples = self._get_audio_info(audio_file)
        boundaries = boundaries.reshape(-1, 2)
        starts, ends = (boundaries * rate).long().clamp(max=samples).unbind(1)
        is_kept = ends - starts >= least
        if not torch.all(is_kept):
            self._warn_once(
                f"segments under {least}",
                f"dropped {int((~is_kept).sum())} of {len(is_kept)} segments of {audio_file}, "
                f"which have fewer than the {least} samples it takes to judge one. This is said "
                "once per model.",
            )
        return boundaries[is_kept]
