"""SpeechBrain's and transformers' recognisers behind one method, from clips to texts."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import torch
from speechbrain.inference import ASR as stock
from speechbrain.inference.interfaces import Pretrained
from speechbrain.utils.data_utils import batch_pad_right
from torch import Tensor

from robust_sb.core.padding import extend
from robust_sb.corpus.errors import AudioError
from robust_sb.ragged.relative import carry, carry_both, own_frames
from robust_sb.ragged.tensor import plain
from robust_sb.shipping.reading import LONGEST_PASS, Clip
from robust_sb.swap.policy import sample_rate
from robust_sb.swap.proxy import Proxy

# At its defaults, silero-vad finds no speech in 38 of FSDD's 300 test clips.
_DETECTOR = {"threshold": 0.3, "min_speech_duration_ms": 0, "speech_pad_ms": 500}


class Recogniser:
    """A long recording is read in ``window`` seconds, with ``context`` seconds on each side.

    Only a CTC model can tell which words belong to the context, so the others share just a pause.
    """

    sample_rate: int
    autocast: torch.autocast
    window: float = 15
    context: float = 0.05
    joiner = " "  # Between the texts of two windows.
    fills_window = False
    batch_seconds: float = 60

    def __call__(self, clips: Sequence[Clip]) -> list[str]:
        """The text of each clip's own part. No clip is empty."""
        raise NotImplementedError

    def speech_in(self, clips: Iterator[Clip]) -> Iterator[Clip]:
        """What the model should hear of a recording: one clip or more."""
        return clips

    def for_recording(self, first: Clip) -> "Recogniser":
        """The recogniser for all the windows of the recording that starts with this one."""
        return self


class _SkipsSilence(Recogniser):
    """Whisper writes words for silence, and costs the same for any clip up to its window."""

    window, context, fills_window, batch_seconds = LONGEST_PASS, 0, True, 8 * LONGEST_PASS

    def speech_in(self, clips: Iterator[Clip]) -> Iterator[Clip]:
        held, threads, find = torch.zeros(0), torch.get_num_threads(), partial(_speech, _detector())
        with ThreadPoolExecutor(threads) as pool:  # The detector uses one thread.
            while found := list(pool.map(find, islice(clips, 4 * threads))):
                for part in chain(*found):
                    if len(held) + len(part) > LONGEST_PASS * self.sample_rate and len(held):
                        yield Clip(held, 0, len(held))
                        held = held[:0]
                    held = torch.cat([held, part])
        yield Clip(held, 0, len(held))


class SpeechBrain(Recogniser):
    def __init__(self, interface: Pretrained) -> None:
        self.interface, tokenizer = interface, interface.tokenizer
        normalizer = getattr(interface.hparams, "audio_normalizer", None)
        self.sample_rate = normalizer.sample_rate if normalizer else round(sample_rate(interface))
        if isinstance(interface, stock.EncoderASR):
            self.context = 1
        if labels := getattr(tokenizer, "lab2ind", None) or getattr(tokenizer, "labels", None):
            self.joiner = getattr(tokenizer, "separator", "") or _joiner(labels)

    def __call__(self, clips: Sequence[Clip]) -> list[str]:
        asr = self.interface
        wavs, lengths = batch_pad_right([clip.samples for clip in clips])
        with self.autocast:
            if isinstance(asr, stock.EncoderASR) and not all(map(_is_whole, clips)):
                scores = asr.encode_batch(*carry_both(wavs, lengths))
                scores, lengths = batch_pad_right(_own_frames(scores, clips))
                decoder = Proxy(asr, encode_batch=lambda *_: scores)
                texts = stock.EncoderASR.transcribe_batch(decoder, wavs, lengths)[0]
            else:
                texts = asr.transcribe_batch(wavs, lengths)[0]
        return [(" ".join(text) if isinstance(text, list) else text).strip() for text in texts]


class SpeechBrainsWhisper(_SkipsSilence, SpeechBrain):
    """SpeechBrain's ``WhisperASR``, whose language is that of its YAML."""


class _Transformers(Recogniser):
    def __init__(self, model: Any, extractor: Any, tokenizer: Any) -> None:
        self.model, self.extractor, self.tokenizer = model, extractor, tokenizer
        self.sample_rate = extractor.sampling_rate

    def _inputs(self, clips: Sequence[Clip], least: int = 0, **options: Any) -> Any:
        audio = [extend(clip.samples, 0, least).numpy() for clip in clips]
        options |= {"return_attention_mask": True, "return_tensors": "pt"}
        inputs = self.extractor(audio, sampling_rate=self.sample_rate, **options)
        return inputs.to(self.model.device).to(self.model.dtype)


class CTC(_Transformers):
    context = 1

    def __init__(self, model: Any, extractor: Any, tokenizer: Any) -> None:
        super().__init__(model, extractor, tokenizer)
        self.joiner = _joiner(tokenizer.convert_ids_to_tokens(range(model.config.vocab_size)))

    def __call__(self, clips: Sequence[Clip]) -> list[str]:
        name = self.model.main_input_name
        # Extractors of features fail on less than a few of their windows.
        least = 0 if name == "input_values" else self.sample_rate // 20
        inputs = self._inputs(clips, least, padding=True)
        mask = next(value for key, value in inputs.items() if key.endswith("mask"))
        inputs[name] = carry(inputs[name], mask.sum(1) / mask.size(1))
        with self.autocast:
            rows = _own_frames(self.model(**inputs).logits, clips)
        return [self.tokenizer.decode(row.argmax(-1).tolist()) for row in rows]


class Whisper(_SkipsSilence, _Transformers):
    joiner = ""  # Its text starts with a space in the languages that have them.
    language: str | None = None

    def __call__(self, clips: Sequence[Clip]) -> list[str]:
        options = {"language": self.language} if self.language else {}
        features = self._inputs(clips).input_features
        with self.autocast:  # Given the features, it would encode them again for the language.
            tokens = self.model.generate(
                encoder_outputs=self.model.get_encoder()(features), **options
            )
        return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)

    def for_recording(self, first: Clip) -> Recogniser:
        config, settled = self.model.generation_config, copy.copy(self)
        forced = dict(getattr(config, "forced_decoder_ids", None) or ()).get(1)
        is_set = self.language or forced or getattr(config, "language", None)
        if not is_set and getattr(config, "lang_to_id", None):
            token = self.model.detect_language(self._inputs([first]).input_features)
            settled.language = self.tokenizer.decode(token)
        return settled


@cache
def _detector() -> Callable[[Tensor], list[dict[str, int]]]:
    threads = torch.get_num_threads()
    from silero_vad import get_speech_timestamps_sequence, load_silero_vad

    torch.set_num_threads(threads)  # That import sets them to 1.
    return partial(
        get_speech_timestamps_sequence, model=load_silero_vad(sequence=True), **_DETECTOR
    )


def _speech(detector: Callable[[Tensor], list[dict[str, int]]], clip: Clip) -> list[Tensor]:
    if len(clip.samples) and (peak := float(clip.samples.abs().max())) > 16:
        raise AudioError(f"Its samples reach {peak:.0f}. Scale them to lie within 1 of 0.")
    return [clip.samples[span["start"] : span["end"]] for span in detector(clip.samples)]


def _joiner(vocabulary: Iterable[Any]) -> str:
    """A space, if the vocabulary has a way to write one."""
    return " " * any(str(token)[:1] in (" ", "|", "▁", "Ġ") for token in vocabulary)


def _is_whole(clip: Clip) -> bool:
    return (clip.start, clip.stop) == (0, len(clip.samples))


def _own_frames(scores: Tensor, clips: Sequence[Clip]) -> list[Tensor]:
    """Each row's frames, less those of its context."""
    rows = []
    for row, count, clip in zip(plain(scores), own_frames(scores).tolist(), clips, strict=True):
        start, stop = (round(count * n / len(clip.samples)) for n in (clip.start, clip.stop))
        rows.append(row[min(start, count - 1) : max(stop, start + 1)])
    return rows
