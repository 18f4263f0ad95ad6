"""Models that have no class of ours, small, and how each takes a padded batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torchaudio
from speechbrain.lobes.models import HifiGAN, MetricGAN, ResNet, VanillaNN, conv_tasnet, wav2vec
from speechbrain.lobes.models.Cnn14 import ConvBlock
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from robust_sb import carry


class Classifier(nn.Module):
    def __init__(self, features=8, width=8):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(features, width, 5, 2, 2), nn.BatchNorm1d(width)
        self.lstm = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)
        self.output = nn.Linear(width, 3)

    def forward(self, x):
        x = self.norm(self.conv(x.transpose(1, 2))).relu()
        return self.output(self.lstm(x.transpose(1, 2))[0].mean(1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv1d(8, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.GELU())
        self.middle = nn.Sequential(
            nn.Conv1d(8, 8, 3, padding=1, padding_mode="replicate"), nn.GELU()
        )
        self.up, self.last = nn.ConvTranspose1d(8, 8, 4, 2, 1), nn.Conv1d(16, 8, 1)

    def forward(self, x):
        return self.last(torch.cat([x, self.up(self.middle(self.down(x)))[..., : x.size(2)]], 1))


class TasNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = conv_tasnet.Encoder(4, 8), conv_tasnet.Decoder(4, 8)
        self.masks = conv_tasnet.MaskNet(8, 4, 4, 3, 2, 1, 2)

    def forward(self, x):
        frames = self.encoder(x)
        return self.decoder(frames, self.masks(frames.permute(0, 2, 1)).permute(1, 3, 0, 2))


class Case(NamedTuple):
    build: Callable
    frame: tuple = (8,)
    dim: int = 1
    takes: str = ""  # Relative `lengths` or integer `counts`. Otherwise they are carried.
    scale: int = 1  # Of the rows' lengths.

    def input(self, size, rows):
        return torch.randn(rows, size, *self.frame).movedim(1, self.dim).contiguous()

    def run(self, model, x, counts, is_ragged=True):
        """The first output. Stock's arithmetic is had with `is_ragged=False`."""
        counts = torch.tensor(counts)
        lengths = counts / x.size(self.dim)
        if self.takes:
            y = model(x, counts if self.takes == "counts" else lengths)
        else:
            y = model(carry(x, lengths, self.dim) if is_ragged else x)
        return y[0] if isinstance(y, tuple) else y


def wav2vec2():
    convolutions = [(8, 10, 5), (8, 3, 2)]
    settings = 8, 0.0, 4, 2, 1, 2, 0.0, 8, 0.0, 0.0, False, 0.0, None
    return torchaudio.models.wav2vec2_model("group_norm", convolutions, False, *settings)


MODELS = {
    "ResNet": Case(
        lambda: ResNet.ResNet(8, channels=[2] * 4, block_sizes=[1] * 4, lin_neurons=4),
        takes="lengths",
    ),
    "Conv-TasNet": Case(TasNet, ()),
    "HiFi-GAN": Case(
        lambda: HifiGAN.HifiganGenerator(8, 1, "1", [[1, 3, 5]], [3], [4], 8, [2]), dim=2
    ),
    "MetricGAN+": Case(
        lambda: MetricGAN.EnhancementGenerator(257, 200, 1), (257,), takes="lengths"
    ),
    "wav2vec front end": Case(lambda: wav2vec.W2VLatentExtractor([4, 4], [3, 3], [2, 2], 0.0), ()),
    "VanillaNN": Case(lambda: VanillaNN.VanillaNN((2, 9, 8), dnn_neurons=4)),
    "Cnn14 block": Case(lambda: ConvBlock(1, 4, "bn"), (1, 8), dim=2),
    "torchaudio Conformer": Case(
        lambda: torchaudio.models.Conformer(8, 2, 8, 1, 5), takes="counts"
    ),
    "torchaudio ConvTasNet": Case(
        lambda: torchaudio.models.ConvTasNet(2, 4, 8, 3, 4, 8, 2, 1), (1,), 2
    ),
    "torchaudio Wav2Letter": Case(lambda: torchaudio.models.Wav2Letter(4, "mfcc", 8), dim=2),
    "torchaudio DeepSpeech": Case(lambda: torchaudio.models.DeepSpeech(8, 8, 4), (1, 8), dim=2),
    "torchaudio wav2vec 2.0": Case(wav2vec2, (), takes="counts", scale=10),
    "torchaudio MelSpectrogram": Case(
        lambda: torchaudio.transforms.MelSpectrogram(n_fft=16, n_mels=4), ()
    ),
    "torch TransformerEncoder": Case(
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 2)
    ),
    "convolution, batch norm and BiLSTM": Case(Classifier),
    "U-Net": Case(UNet, dim=2),
}


class FloatOperators(TorchDispatchMode):
    """Counts the operators that compute floats. A view computes nothing."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        y = op(*args, **kwargs or {})
        first = y[0] if isinstance(y, tuple | list) and y else y
        is_float = isinstance(first, torch.Tensor) and (
            first.is_floating_point() or first.is_complex()
        )
        self.count += is_float and not op.is_view and "_unsafe_view" not in op.__name__
        return y
