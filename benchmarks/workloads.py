"""Whole encoders and models in stock SpeechBrain, and the mixed batches that they are timed on."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
from speechbrain.lobes.models.CRDNN import CRDNN
from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN
from speechbrain.lobes.models.transformer.TransformerASR import EncoderWrapper, TransformerASR
from speechbrain.lobes.models.Xvector import Xvector
from speechbrain.nnet.containers import LengthsCapableSequential
from speechbrain.processing.features import InputNormalization
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import robust_sb
from benchmarks.timing import SHAPES, Step


@dataclass
class Batch:
    """Rows of ``sizes`` steps, each step of shape ``frame``."""

    sizes: list[int]
    frame: tuple[int, ...] = ()

    @staticmethod
    def even(rows: int, longest: int, speech: float, *frame: int) -> "Batch":
        """Rows that fall evenly from ``longest``, so that ``speech`` is their share."""
        shortest = (2 * speech - 1) * longest
        return Batch(torch.linspace(longest, shortest, rows).round().long().tolist(), frame)

    @property
    def speech(self) -> float:
        return sum(self.sizes) / (len(self.sizes) * max(self.sizes))

    def scaled(self, times: int) -> "Batch":
        return Batch([size for size in self.sizes for _ in range(times)], self.frame)

    def others(self) -> list["Batch"]:
        """Batches with the same share of speech, each half a percent longer than the last."""
        factors = (1 + (i - SHAPES // 2) / 200 for i in range(SHAPES))
        return [Batch([round(n * factor) for n in self.sizes], self.frame) for factor in factors]

    def tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        lengths = torch.tensor(self.sizes) / max(self.sizes)
        x = torch.randn(len(self.sizes), max(self.sizes), *self.frame)
        return x.to(device), lengths.to(device)


MIXED = Batch([200, 180, 165, 150, 135, 120, 110, 100, 90, 75, 65, 50], (640,))
NEARLY_FULL = Batch.even(12, 200, 0.95, 640)


def length_aware(stock: nn.Module) -> nn.Module:
    return robust_sb.convert(copy.deepcopy(stock), length_aware=True)


def step(
    model: Any,
    batch: Batch,
    device: torch.device,
    train: bool,
    alone: bool = False,
    varies: bool = False,
    bf16: bool = False,
) -> Step:
    """A forward pass, with a backward pass if ``train``. With ``alone``, one row at a time.

    If the batch ``varies``, each step has another shape than the last 15.
    """
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=bf16 or device.type == "cuda")

    def pieces(batch: Batch) -> list[tuple[Tensor, Tensor]]:
        x, lengths = batch.tensors(device)
        rows = [(x[i : i + 1, :n], lengths.new_ones(1)) for i, n in enumerate(batch.sizes)]
        return rows if alone else [(x, lengths)]

    turns = itertools.cycle([pieces(each) for each in (batch.others() if varies else [batch])])

    def run() -> None:
        model.train(train)
        for piece in next(turns):
            with torch.set_grad_enabled(train), autocast:
                y = model(*piece)
            if train:
                y.float().square().sum().backward()
        model.zero_grad()

    model.to(device)
    return run


@torch.no_grad()
def own_products(stock: nn.Module, batch: Batch) -> int:
    """The multiply-adds of a forward pass on each row alone, with the positions projected once."""
    model, total = robust_sb.convert(copy.deepcopy(stock), length_aware=False).cpu().eval(), 0
    for size in batch.sizes:
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(1, size, *batch.frame), torch.ones(1))
        parts = counter.get_flop_counts()
        shared = sum(sum(parts[name].values()) for name in parts if name.endswith("linear_pos"))
        total += counter.get_total_flops() - shared * (size < max(batch.sizes))
    return total // 2


def transformer(kind: str, inputs: int, width: int, layers: int, heads: int, hidden: int) -> Any:
    return EncoderWrapper(
        TransformerASR(
            *(30, inputs, width, heads, layers, 0, 4 * width),
            encoder_module=kind,
            attention_type="RelPosMHAXL",
            csgu_linear_units=hidden,
            normalize_before=True,
            causal=False,
        )
    )


def encoder(kind: str, layers: int = 4) -> nn.Module:
    """A LibriSpeech recipe's encoder at its full width, from the front end's output."""
    return transformer(kind, 640, 512, layers, 8, 3072)


def from_waveform(mels: int, rate: int, **layers: nn.Module) -> nn.Module:
    return LengthsCapableSequential(
        features=Fbank(sample_rate=rate, n_fft=rate * 32 // 1000, n_mels=mels),
        normalize=InputNormalization(norm_type="sentence"),
        **layers,
    )


def front_end(mels: int, channels: tuple[int, int]) -> nn.Module:
    return ConvolutionFrontEnd(
        (8, 10, mels), 2, 1, channels, strides=(2, 2), residuals=(False, False)
    )


def recogniser(kind: str = "branchformer", layers: int = 6) -> nn.Module:
    return from_waveform(80, 16000, CNN=front_end(80, (64, 32)), encoder=encoder(kind, layers))


def small_recogniser() -> nn.Module:
    """About the size of the recipe's small models."""
    layers = transformer("branchformer", 128, 64, 3, 4, 256)
    return from_waveform(32, 8000, CNN=front_end(32, (16, 16)), encoder=layers)


def ecapa() -> nn.Module:
    return from_waveform(80, 16000, model=ECAPA_TDNN(80))


def xvector() -> nn.Module:
    return from_waveform(24, 16000, model=Xvector(in_channels=24))


class Wav2Vec2(nn.Module):
    """The size of wav2vec2-base, with random weights."""

    def __init__(self, layers: int = 12) -> None:
        super().__init__()
        config = transformers.Wav2Vec2Config(num_hidden_layers=layers, layerdrop=0)
        self.model = transformers.Wav2Vec2Model(config)

    def forward(self, wavs: Tensor, lengths: Tensor) -> Tensor:
        counts = (lengths * wavs.size(1)).round().unsqueeze(1)
        return self.model(wavs, torch.arange(wavs.size(1), device=wavs.device) < counts)[0]


def crdnn() -> nn.Module:
    model = CRDNN(input_size=40, time_pooling=True, time_pooling_size=4, rnn_layers=2)
    return from_waveform(40, 16000, model=model)


# Each model, its number of rows, and its longest row in samples.
WHOLE: dict[str, tuple[Callable[[], nn.Module], int, int]] = {
    "Branchformer recogniser": (recogniser, 8, 96000),
    "Small recogniser": (small_recogniser, 32, 6400),
    "ECAPA-TDNN": (ecapa, 8, 48000),
    "X-vector": (xvector, 8, 48000),
    "CRDNN": (crdnn, 8, 32000),
}
