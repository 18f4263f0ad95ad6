"""What SpeechBrain's wrappers of wav2vec 2.0, WavLM, HuBERT and Whisper gain."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robust_sb.core.context import name_of
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import as_tensor, is_capturing
from robust_sb.integrations.huggingface import steps
from robust_sb.integrations.huggingface.steps import standardise
from robust_sb.ragged.tensor import holds_ragged, layout_of, plain
from robust_sb.swap.entry import enter
from robust_sb.swap.following import attach_frames, follow, for_caller
from robust_sb.swap.given import parameters
from robust_sb.swap.layer import Layer
from robust_sb.swap.packed import in_groups
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import robust_class


class WaveformWrapper(Layer):
    """Hands the lengths to the model that it holds. One that we do not know gets them ragged."""

    model: Any
    training: bool

    def forward(  # type: ignore[override]
        self, wav: Tensor, wav_lens: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As stock. If ``length_aware``, ``wav_lens`` or ``num_frames`` end each row."""
        samples = self._frames(wav, wav_lens, num_frames)
        if samples is None:
            return self._stock.forward(self, wav, as_tensor(wav_lens, wav))
        if self.training:  # A step draws once which layers to drop.
            return for_caller(self._run(wav, samples), num_frames)
        return for_caller(in_groups(self, self._run, wav, samples), num_frames)

    def _run(self, wav: Tensor, samples: Frames) -> Tensor:
        return self._stock.forward(self._stand_in(samples), wav)

    def output_frames(self, num_frames: Tensor) -> Tensor:
        if self._returns_layers():
            return steps.hidden_frames(self.model.config, Frames(num_frames)).counts
        return steps.output_frames(self.model, num_frames)

    @classmethod
    def _children_with_frames(cls, module: Any) -> Iterator[tuple[str, Any, int]]:
        return iter(() if _takes_frames(module.model) else [("model", module.model, 1)])

    def _returns_layers(self) -> bool:
        """Whether the output is made of hidden states, which come before a strided adapter."""
        return True

    def _stand_in(self, samples: Frames) -> Any:
        return Proxy(self, model=partial(self._run_model, samples))

    def _run_model(self, samples: Frames, wav: Tensor, **kwargs: Any) -> Any:
        if _takes_frames(self.model):
            return self.model(wav, **kwargs, num_frames=samples)
        if "attention_mask" in parameters(self.model):  # As stock passes it.
            kwargs["attention_mask"] = samples.mask(wav).long()
        return follow(self.model, self._site.child("model"), samples, wav, **kwargs)[0]


class NormalisingWrapper(WaveformWrapper):
    """Also normalises its input and its output over each row's own frames."""

    normalize_wav: bool
    output_norm: bool
    output_all_hiddens: bool

    def extract_features(
        self, wav: Tensor, wav_lens: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As ``forward``, but with gradients even if the model is frozen."""
        if holds_ragged(wav):
            arguments = (wav,) if wav_lens is None else (wav, wav_lens)
            return enter(self, self._site, arguments, {}, self.extract_features)
        samples = self._frames(wav, wav_lens, num_frames)
        if samples is None:
            return self._stock.extract_features(self, wav, as_tensor(wav_lens, wav))
        return for_caller(self._extract(samples, wav), num_frames)

    def _returns_layers(self) -> bool:
        return self.output_all_hiddens

    def _stand_in(self, samples: Frames) -> Any:
        return Proxy(self, extract_features=lambda wav, _: self._extract(samples, wav))

    def _extract(self, samples: Frames, wav: Tensor) -> Tensor:
        self._require_frames(wav)
        model = partial(self._run_model, samples)
        y = self._stock.extract_features(
            Proxy(self, model=model, normalize_wav=False, output_norm=False),
            standardise(wav, samples) if self.normalize_wav else wav,
        )
        frames = samples.map(self.output_frames)
        if not self.output_all_hiddens:
            return attach_frames(standardise(y, frames) if self.output_norm else y, frames)
        if self.output_norm:
            y = standardise(y.transpose(0, 1), frames.along(2)).transpose(0, 1).contiguous()
        return attach_frames(y, frames.along(2, batch_dim=1))  # The layers come first.


def _takes_frames(model: Any) -> bool:
    """Whether the model takes ``num_frames``. Adapters and compile forward this lookup to it."""
    return hasattr(model, "_takes_frames") or hasattr(robust_class(model), "_takes_frames")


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
            output = attach_frames(output, samples.map(self.output_frames).along(2, batch_dim=1))
        return for_caller(output, num_frames)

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
                self._warn_once(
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
