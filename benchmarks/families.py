"""One model of each family in SpeechBrain's recipes, and some that users write by hand.

Each has its recipe's width and one or two of its layers, and is called as its recipe calls it.
"""

import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from speechbrain.integrations.huggingface.whisper import Whisper
from speechbrain.lobes.models import (
    CRDNN,
    ECAPA_TDNN,
    Cnn14,
    ContextNet,
    HifiGAN,
    MetricGAN,
    ResNet,
    VanillaNN,
    Xvector,
    conv_tasnet,
    dual_path,
)
from speechbrain.lobes.models.DiffWave import DiffWave
from speechbrain.lobes.models.FastSpeech2 import FastSpeech2
from speechbrain.lobes.models.Tacotron2 import Tacotron2
from speechbrain.lobes.models.transformer.TransformerSE import CNNTransformerSE
from speechbrain.nnet import RNN
from speechbrain.nnet.transducer.transducer_joint import Transducer_joint
from speechbrain.processing.features import ISTFT, STFT
from torch import Tensor, nn

from benchmarks import workloads
from robust_sb.ragged.tensor import plain


class Family(NamedTuple):
    """``run(model, x, lengths)`` is the recipe's own code. A frame has ``hop`` of its steps."""

    build: Callable[[], nn.Module]
    step: tuple[int, ...]
    run: Callable[..., Any] = lambda model, x, _: model(x)
    hop: float = 1
    rows: int = 16
    most_rows: int = 128  # Less where a row takes much memory, however short it is.


def with_lengths(model: Any, x: Tensor, lengths: Tensor) -> Any:
    return model(x, lengths=lengths)


def mask_of(x: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(x.size(1), device=x.device) < (lengths * x.size(1)).round().unsqueeze(1)


class CellLoop(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(80, 256)

    def forward(self, x: Tensor) -> Tensor:
        state, states = x.new_zeros(len(x), 256), []
        for t in range(x.size(1)):
            states.append(state := self.cell(x[:, t], state))
        return torch.stack(states, 1)


class AttentionDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.key, self.cell = nn.Linear(256, 256), nn.GRUCell(256, 256)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        hidden, keys = ~mask_of(x, lengths).unsqueeze(1), self.key(x).mT
        state, states = x.new_zeros(len(x), 256), []
        for _ in range(60):
            weights = torch.bmm(state.unsqueeze(1), keys).masked_fill(hidden, -1e9).softmax(2)
            states.append(state := self.cell(torch.bmm(weights, x).squeeze(1), state))
        return torch.stack(states, 1)


class SelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(256, 768)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        scores = (query @ key.mT / 8).masked_fill(~mask_of(x, lengths)[:, None, None], -1e9)
        return (scores.softmax(3) @ value).transpose(1, 2).flatten(2)


def decode(model: Any, x: Tensor, lengths: Tensor) -> Any:
    return model(x.new_ones(len(x), 30, 128), x, lengths)


def transduce(model: Any, x: Tensor, _: Tensor) -> Tensor:
    encoder, joint, output = model
    return output(joint(encoder(x).unsqueeze(2), x.new_ones(len(x), 1, 10, 640)))


def separator(masks: nn.Module) -> nn.Module:
    ends = dual_path.Encoder(16, 256), dual_path.Decoder(256, 1, 16, 8, bias=False)
    return nn.ModuleList([ends[0], masks, ends[1]])


def dual(block: Callable[[], nn.Module]) -> nn.Module:
    return separator(dual_path.Dual_Path_Model(256, 256, block(), block(), 1, K=250))


def separate(model: Any, x: Tensor, _: Tensor) -> Tensor:
    encoder, masks, decoder = model
    frames = encoder(x)
    return torch.stack([decoder(frames * mask) for mask in masks(frames)], 2)


def enhance(model: Any, x: Tensor, lengths: Tensor) -> Tensor:
    analyse, masks, synthesise = model
    spectrum = analyse(x)
    mask = masks(spectrum.square().sum(3).log1p(), lengths=lengths)
    return synthesise(spectrum * mask.unsqueeze(3), sig_length=x.size(1))


def diffuse(model: Any, x: Tensor, _: Tensor) -> Tensor:
    return model(x.unsqueeze(1), x.new_ones(len(x), dtype=torch.long))


def whisper() -> nn.Module:
    """One layer of whisper-base's encoder, with random weights."""
    sizes = {"layers": 1, "attention_heads": 8, "ffn_dim": 2048}
    halves: Any = {f"{part}_{k}": n for part in ("encoder", "decoder") for k, n in sizes.items()}
    with tempfile.TemporaryDirectory() as folder:
        transformers.utils.logging.disable_progress_bar()
        config = transformers.WhisperConfig(d_model=512, **halves)
        transformers.WhisperModel(config).save_pretrained(folder)
        transformers.WhisperFeatureExtractor().save_pretrained(folder)
        return Whisper(folder, folder, encoder_only=True)


def text_for(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each five frames, and their counts. These recipes' batches carry no lengths."""
    own = mask_of(plain(x)[:, ::5], plain(lengths))
    return own.long(), own.sum(1)


def tacotron(model: Any, x: Tensor, lengths: Tensor) -> Any:
    tokens, counts = text_for(x, lengths)
    frames = mask_of(plain(x), plain(lengths)).sum(1)
    return model((tokens, counts, plain(x).mT, tokens.size(1), frames), tokens.size(1))[1]


def fastspeech() -> nn.Module:
    half = 1, 2, 384, 1024, 384, 384, 0.2
    return FastSpeech2(
        *half, *half, False, "1dcnn", [9, 1], 42, 80, 512, 5, 5, 0.5, 0, 3, 3, 3, 0.5
    )


def speak(model: Any, x: Tensor, lengths: Tensor) -> Any:
    tokens, _ = text_for(x, lengths)
    contour = x.new_ones(len(x), 5 * tokens.size(1))
    return model(tokens, 5 * tokens, contour, contour)[1]


def crdnn(kind: type) -> nn.Module:
    sizes = {"cnn_channels": [128, 256], "rnn_layers": 1, "rnn_neurons": 1024, "dnn_neurons": 512}
    return CRDNN.CRDNN(
        input_size=40, rnn_class=kind, time_pooling=True, time_pooling_size=4, **sizes
    )


def encoder(kind: str) -> Family:
    return Family(lambda: workloads.encoder(kind, 1), (640,), lambda m, *x: m(*x), rows=8)


HAND_WRITTEN = {
    "LSTM, both ways": Family(lambda: RNN.LSTM(256, input_size=80, bidirectional=True), (80,)),
    "torch's GRU": Family(lambda: nn.GRU(80, 256, batch_first=True, bidirectional=True), (80,)),
    "A loop over GRUCell": Family(CellLoop, (80,)),
    "Attention decoder with a mask": Family(AttentionDecoder, (256,), with_lengths),
    "Self-attention with a mask": Family(SelfAttention, (256,), with_lengths),
}
OF_RECIPES = {
    "CRDNN with LSTM": Family(lambda: crdnn(RNN.LSTM), (40,), rows=4),
    "LiGRU": Family(lambda: RNN.LiGRU(512, (1, 1, 256), bidirectional=True), (256,), hop=1 / 3),
    "AttentionalRNNDecoder": Family(
        lambda: RNN.AttentionalRNNDecoder(
            "gru", "location", 1024, 1024, 1, 512, 128, channels=10, kernel_size=100
        ),
        (512,),
        decode,
        1 / 4,
        8,
    ),
    "Transducer joint": Family(
        lambda: nn.ModuleList([nn.Linear(512, 640), Transducer_joint(), nn.Linear(640, 1000)]),
        (512,),
        transduce,
        1 / 4,
        8,
    ),
    "VanillaNN": Family(
        lambda: VanillaNN.VanillaNN((1, 1, 1024), dnn_neurons=1024), (1024,), rows=8
    ),
    "Transformer": encoder("transformer"),
    "Conformer": encoder("conformer"),
    "Branchformer": encoder("branchformer"),
    "ContextNet": Family(
        lambda: ContextNet.ContextNet((1, 200, 80), num_blocks=3, strides=[1, 2, 1]), (80,), rows=8
    ),
    "wav2vec 2.0": Family(lambda: workloads.Wav2Vec2(1), (), lambda m, *x: m(*x), 160, 2),
    "Whisper": Family(whisper, (), hop=160, rows=2, most_rows=4),
    "ECAPA-TDNN": Family(lambda: ECAPA_TDNN.ECAPA_TDNN(80), (80,), with_lengths, rows=4),
    "X-vector": Family(lambda: Xvector.Xvector(in_channels=24), (24,), lambda m, *x: m(*x), rows=8),
    "ResNet": Family(lambda: ResNet.ResNet(80, block_sizes=[1] * 4), (80,), with_lengths, 1 / 3, 4),
    "CNN14": Family(lambda: Cnn14.Cnn14(80, 2048), (80,), hop=2 / 3, rows=4),
    "SepFormer": Family(
        lambda: dual(lambda: dual_path.SBTransformerBlock(1, 256, 8, 1024, norm_before=True)),
        (),
        separate,
        20,
        4,
        16,
    ),
    "DPRNN": Family(
        lambda: dual(lambda: dual_path.SBRNNBlock(256, 128, 1)), (), separate, 20, 4, 16
    ),
    "Conv-TasNet": Family(
        lambda: separator(conv_tasnet.MaskNet(256, 256, 512, 3, 4, 1, 2)), (), separate, 20, 4
    ),
    "MetricGAN+": Family(
        lambda: nn.ModuleList(
            [STFT(16000, 32, 16, 512), MetricGAN.EnhancementGenerator(), ISTFT(16000, 512, 32, 16)]
        ),
        (),
        enhance,
        160,
        8,
    ),
    "Enhancement Transformer": Family(
        lambda: CNNTransformerSE(256, 257, num_layers=1, d_ffn=512, nhead=16), (256,), rows=8
    ),
    "Tacotron 2": Family(Tacotron2, (80,), tacotron, 1 / 8, 4),
    "FastSpeech 2": Family(fastspeech, (80,), speak, rows=4),
    "HiFi-GAN": Family(
        lambda: HifiGAN.HifiganGenerator(80, 1, "1", [[1, 3, 5]], [7], [16, 16], 512, [8, 8]),
        (80,),
        lambda model, x, _: model(x.mT),
        1 / 8,
        4,
    ),
    "DiffWave": Family(lambda: DiffWave(80, 4, 64, 4, 50, True), (), diffuse, 40, 4),
}
