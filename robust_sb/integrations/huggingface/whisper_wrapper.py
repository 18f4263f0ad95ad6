"""What SpeechBrain's wrapper of Whisper gains."""

from typing import Any

import torch
from torch import Tensor

from robust_sb.core.frames import Counts
from robust_sb.core.lengths import is_capturing
from robust_sb.core.utterances import name_of
from robust_sb.ragged.tensor import layout_of, plain
from robust_sb.swap.following import answer, told
from robust_sb.swap.layer import Layer
from robust_sb.swap.proxy import Proxy


class WhisperWrapper(Layer):
    """If ``length_aware``, each row's log-mel is floored by its own maximum, not by the batch's.

    Whisper extends every clip with zeros to 30 s, and all the frames of that window are the row's
    own. So it needs lengths only if the padding holds something other than zeros.
    """

    model: Any
    encoder_only: bool
    output_all_hiddens: bool

    def forward(  # type: ignore[override]
        self,
        wav: Tensor,
        decoder_input_ids: Tensor | None = None,
        *,
        wav_lens: Tensor | None = None,
        num_frames: Counts | None = None,
    ) -> Any:
        """As stock. Without tokens, the logits and the attention weights are None."""
        samples, model = self._frames(wav, wav_lens, num_frames), self
        if decoder_input_ids is None:
            model = Proxy(self, forward_decoder=lambda *_: (None, None, None))  # type: ignore[assignment]
        if samples is None:
            return self._stock.forward(model, wav, decoder_input_ids)
        output = self._stock.forward(model, samples.fill(wav), decoder_input_ids)
        if self.output_all_hiddens:  # The layers come first.
            output = told(output, samples.map(self.output_frames).along(2, batch_dim=1))
        return answer(output, num_frames)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        """The whole window, for any number of samples."""
        return torch.full_like(num_frames, self.model.config.max_source_positions)

    def pad_or_trim(self, array: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """As stock, and name each utterance of which something is cut."""
        array = self._without_padding(array)
        window = self._stock.pad_or_trim(self, array, *args, **kwargs)
        if not is_capturing() and (size := window.size(-1)) < array.size(-1):
            is_cut = array[..., size:].any(-1).flatten().tolist()
            for row in (row for row, cut in enumerate(is_cut) if cut):
                name = name_of(row, len(is_cut))
                self._say_once(
                    f"trimmed {name}",
                    f"hears only the first {size} samples of {repr(name) if name else 'a clip'}, "
                    "which is longer. Cut it and its transcript into segments.",
                )
        return window

    def log_mel_spectrogram(self, audio: Tensor, padding: int = 0) -> Tensor:
        """As stock. If ``length_aware``, no row of a batch depends on another."""
        audio, stock = self._without_padding(audio), self._stock.log_mel_spectrogram
        if not self.length_aware or audio.dim() < 2:
            return stock(self, audio, padding)
        return torch.stack([stock(self, row, padding) for row in audio])

    def forward_decoder(self, *args: Any, **kwargs: Any) -> Any:
        """As stock. Searchers call this with the encoder's output, which may carry lengths."""
        return self._stock.forward_decoder(self, *plain(args), **plain(kwargs))

    def _reads_padding(self) -> bool:
        return False

    def _without_padding(self, wav: Tensor) -> Tensor:
        """``wav`` as a plain tensor, with zeros past the ends of rows whose lengths it carries."""
        layout = layout_of(wav)
        return layout.fill(plain(wav)) if layout and self.length_aware else plain(wav)
