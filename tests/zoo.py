"""Small instances of every model and layer, each built the same way from either package."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import numpy
import torch
from speechbrain.nnet import RNN, attention
from speechbrain.utils.dynamic_chunk_training import DynChunkTrainConfig

from robust_sb import carry
from robust_sb.core.lengths import frame_mask
from robust_sb.ragged.tensor import plain


def with_lengths(model, x, lengths):
    return model(x) if lengths is None else model(x, lengths)


def by_keyword(model, x, lengths):
    return (model(x) if lengths is None else model(x, lengths=lengths))[0]


def after_flag(model, x, lengths):
    return model(x) if lengths is None else model(x, False, lengths)


def carried(model, x, lengths, dim=1):
    return model(x) if lengths is None else plain(model(carry(x, lengths, dim)))


def carried_last(model, x, lengths):
    return carried(model, x, lengths, 2)


def carried_and_passed(model, x, lengths):
    return plain(model(carry(x, lengths), lengths))


def padding_mask(x, lengths):
    if lengths is None:
        return None
    return ~frame_mask((lengths * x.size(1)).round().long(), x.size(1))


def with_mask(model, x, lengths):
    relative = isinstance(
        next(m for m in model.modules() if is_attention(m)), attention.RelPosMHAXL
    )
    positions = attention.RelPosEncXL(x.size(2)).to(x.device)(x) if relative else None
    return model(x, src_key_padding_mask=padding_mask(x, lengths), pos_embs=positions)[0]


def is_attention(module):
    return type(module).__name__ in ("MultiheadAttention", "RelPosMHAXL", "RoPEMHA", "HyperMixing")


def encode(model, x, lengths):
    return model.encode(x, lengths)


def encode_in_chunks(model, x, lengths):
    return model.encode(x, lengths, dynchunktrain_config=DynChunkTrainConfig(4, 1))


def decode_too(model, x, lengths):
    return model(x, torch.tensor([[1, 2, 3]], device=x.device).expand(len(x), -1), lengths)[1]


def masked_module(model, x, lengths):
    return model(x, None if lengths is None else padding_mask(x, lengths).unsqueeze(-1))


def normalise(model, x, lengths):
    return model(x.clone(), torch.ones(len(x), device=x.device) if lengths is None else lengths)


def speak(model, x, lengths):
    tokens = (x[..., 0].detach().nan_to_num().abs() * 3).long().clamp(max=8) + 1
    if lengths is not None:
        tokens = tokens.masked_fill(padding_mask(x, lengths), 0)
    # Stock moves it on each call, which on the stand-in for a GPU cuts off earlier gradients.
    table = model.encPreNet.token_embedding
    with mock.patch.object(table, "to", lambda _: table):
        return model(tokens, durations=(tokens > 0).long())[1]


@dataclass
class Case:
    path: str
    kwargs: dict = field(default_factory=dict)
    frame: tuple = (8,)  # The shape of one frame.
    run: Callable = with_lengths
    time_dim: int = 1
    sizes: tuple = (37, 1, 2, 3, 4, 5, 6, 9, 15, 16, 17, 30, 31)  # Round each pad and stride.

    def build(self, package="robust_sb", **options):
        module, name = f"{package}.{self.path}".rsplit(".", 1)
        torch.manual_seed(0)
        numpy.random.seed(0)
        return getattr(importlib.import_module(module), name)(**self.kwargs, **options)

    def pair(self, **options):
        """Stock's and ours in eval mode, with the same weights, large enough to show mistakes."""
        stock, ours = self.build("speechbrain"), self.build(**options)
        ours.load_state_dict(enliven(stock).state_dict())
        return stock.eval(), ours.eval()

    def input(self, batch, size):
        return torch.randn(batch, size, *self.frame).movedim(1, self.time_dim).contiguous()

    def batch(self):
        sizes = torch.tensor(self.sizes)
        return self.input(len(sizes), self.sizes[0]), sizes / self.sizes[0]


def enliven(model):
    """Redraw what starts near zero: the gating unit's 1e-6 kernel hides every padding mistake."""
    for name, parameter in model.named_parameters():
        if parameter.abs().max() < 1e-3 or ".csgu.conv." in name:
            parameter.data.normal_(std=0.2)
    return model


CNN, MODELS, ATTENTION = "nnet.CNN.", "lobes.models.", "lobes.models.transformer."
SHAPE, IMAGE = {"input_shape": (2, 40, 8)}, {"input_shape": (2, 40, 8, 4)}
K31 = {"out_channels": 4, "kernel_size": 31, **SHAPE}
K3X3 = {"out_channels": 4, "kernel_size": 3, "stride": 2, **IMAGE}
FRONT_END = {
    "num_blocks": 2,
    "num_layers_per_block": 1,
    "out_channels": (4, 4),
    "strides": (2, 2),
    "residuals": (False, True),
}
ENCODER = {"d_model": 8, "nhead": 2}
BRANCH = {**ENCODER, "csgu_linear_units": 16}
CONFORMER = {**ENCODER, "d_ffn": 16}
CNN_FFN = {**CONFORMER, "ffn_type": "1dcnn", "ffn_cnn_kernel_size_list": [9, 1]}
ASR = {
    **BRANCH,
    **CONFORMER,
    "tgt_vocab": 5,
    "input_size": 8,
    "num_encoder_layers": 2,
    "num_decoder_layers": 1,
    "normalize_before": True,
    "causal": False,
}
CRDNN = {
    "input_size": 8,
    "cnn_channels": [4, 4],
    "time_pooling": True,
    "time_pooling_size": 4,
    "rnn_layers": 2,
    "rnn_neurons": 6,
    "dnn_neurons": 6,
}
RECURRENT = {"hidden_size": 4, "num_layers": 2, "bidirectional": True, **SHAPE}
FASTSPEECH = {
    **{
        f"{side}_{name}": value
        for side in ("enc", "dec")
        for name, value in {
            "num_layers": 1,
            "num_head": 2,
            "d_model": 8,
            "ffn_dim": 8,
            "k_dim": 8,
            "v_dim": 8,
            "dropout": 0.1,
        }.items()
    },
    **{f"{name}_pred_kernel_size": 3 for name in ("dur", "pitch", "energy")},
    "normalize_before": False,
    "ffn_type": "1dcnn",
    "ffn_cnn_kernel_size_list": [9, 1],
    "n_char": 10,
    "n_mels": 4,
    "postnet_embedding_dim": 8,
    "postnet_kernel_size": 5,
    "postnet_n_convolutions": 3,
    "postnet_dropout": 0.1,
    "padding_idx": 0,
    "variance_predictor_dropout": 0.1,
}
HIFIGAN = {
    "in_channels": 8,
    "out_channels": 1,
    "resblock_type": "1",
    "resblock_dilation_sizes": [[1, 3, 5]],
    "resblock_kernel_sizes": [11],
    "upsample_kernel_sizes": [16, 4],
    "upsample_initial_channel": 8,
    "upsample_factors": [8, 2],
}
SEPFORMER = {
    "encoder_out_nchannels": 8,
    "masknet_chunksize": 4,
    "masknet_numlayers": 1,
    **{
        f"{side}_{name}": value
        for side in ("intra", "inter")
        for name, value in {"numlayers": 1, "nhead": 2, "dffn": 8}.items()
    },
}
WAVEFORM = {"frame": (), "sizes": (2500, 1, 159, 160, 161, 330, 799, 800, 1790)}
CHANNELS_FIRST = {"time_dim": 2}
ECAPA = MODELS + "ECAPA_TDNN."
BLOCK = {"in_channels": 8, "out_channels": 16, "kernel_size": 3, "dilation": 2}

# The rows of the table in docs/models.md.
DOCUMENTED = {
    "Conv1d": Case(CNN + "Conv1d", K31),
    "Conv2d": Case(CNN + "Conv2d", K3X3, (8, 4)),
    "SincConv": Case(
        CNN + "SincConv",
        {"out_channels": 4, "kernel_size": 129, "in_channels": 1},
        (),
        sizes=(150, 1, 64, 65, 66, 129),
    ),
    "DepthwiseSeparableConv1d": Case(CNN + "DepthwiseSeparableConv1d", K31),
    "CConv1d": Case("nnet.complex_networks.c_CNN.CConv1d", K31),
    "QConv1d": Case("nnet.quaternion_networks.q_CNN.QConv1d", K31),
    "Pooling1d": Case("nnet.pooling.Pooling1d", {"pool_type": "avg", "kernel_size": 4}),
    "StatisticsPooling": Case("nnet.pooling.StatisticsPooling"),
    "Fbank": Case(
        "lobes.features.Fbank", {"deltas": True, "context": True, "n_mels": 8}, **WAVEFORM
    ),
    "MFCC": Case("lobes.features.MFCC", {"n_mels": 8, "n_mfcc": 4}, **WAVEFORM),
    "ConvolutionFrontEnd": Case(MODELS + "convolution.ConvolutionFrontEnd", FRONT_END | SHAPE),
    "ConvolutionalSpatialGatingUnit": Case(
        MODELS + "convolution.ConvolutionalSpatialGatingUnit", {"input_size": 8}
    ),
    "BranchformerEncoder": Case(
        ATTENTION + "Branchformer.BranchformerEncoder", {"num_layers": 2, **BRANCH}, run=with_mask
    ),
    "ConformerEncoder": Case(
        ATTENTION + "Conformer.ConformerEncoder", {"num_layers": 2, **CONFORMER}, run=with_mask
    ),
    "TransformerEncoder": Case(
        ATTENTION + "Transformer.TransformerEncoder", {"num_layers": 2, **CNN_FFN}, run=with_mask
    ),
    "TransformerASR": Case(
        ATTENTION + "TransformerASR.TransformerASR",
        ASR | {"encoder_module": "branchformer", "attention_type": "RelPosMHAXL"},
        run=decode_too,
    ),
    "ECAPA_TDNN": Case(
        ECAPA + "ECAPA_TDNN",
        {"input_size": 8, "lin_neurons": 4, "channels": [8, 8, 8, 8, 24], "res2net_scale": 4},
    ),
    "Xvector": Case(
        MODELS + "Xvector.Xvector", {"in_channels": 8, "tdnn_channels": [8] * 5, "lin_neurons": 4}
    ),
    "CRDNN": Case(MODELS + "CRDNN.CRDNN", CRDNN),
    "ContextNet": Case(
        MODELS + "ContextNet.ContextNet",
        {"out_channels": 4, "conv_channels": [4] * 3, "strides": [2] * 3, "num_blocks": 3}
        | {"num_layers": 2, **SHAPE},
    ),
    "FastSpeech2": Case(MODELS + "FastSpeech2.FastSpeech2", FASTSPEECH, run=speak),
    "HifiganGenerator": Case(
        MODELS + "HifiGAN.HifiganGenerator", HIFIGAN, run=carried_last, time_dim=2
    ),
    "SepformerWrapper": Case(MODELS + "dual_path.SepformerWrapper", SEPFORMER, (), carried),
}

# The rows of that page's table of models that `convert` serves with no class of ours.
FOREIGN = {
    "ResNet": Case(
        MODELS + "ResNet.ResNet",
        {"input_size": 8, "channels": [2] * 4, "lin_neurons": 4},
        run=carried_and_passed,
    ),
    "conv_tasnet.MaskNet": Case(
        MODELS + "conv_tasnet.MaskNet",
        dict(zip("NBHPXRC", (8, 4, 4, 3, 2, 1, 2), strict=True)),
        run=lambda *call: carried_last(*call)[0],
        time_dim=2,
    ),
    "MetricGAN.EnhancementGenerator": Case(
        MODELS + "MetricGAN.EnhancementGenerator",
        {"input_size": 8, "hidden_size": 200, "num_layers": 1},
        run=carried_and_passed,
    ),
    "wav2vec.W2VLatentExtractor": Case(
        MODELS + "wav2vec.W2VLatentExtractor",
        {"out_channels": [4, 4], "kernel_sizes": [3, 3], "strides": [2, 2]},
        (),
        carried,
    ),
    "VanillaNN": Case(MODELS + "VanillaNN.VanillaNN", {"dnn_neurons": 4, **SHAPE}, run=carried),
}

CASES = DOCUMENTED | {
    "DepthwiseSeparableConv2d": Case(CNN + "DepthwiseSeparableConv2d", K3X3, (8, 4)),
    "CConv2d": Case("nnet.complex_networks.c_CNN.CConv2d", K3X3, (8, 4), after_flag),
    "QConv2d": Case("nnet.quaternion_networks.q_CNN.QConv2d", K3X3, (8, 4)),
    "Pooling2d": Case(
        "nnet.pooling.Pooling2d", {"pool_type": "max", "kernel_size": (3, 2)}, (8, 4)
    ),
    "STFT": Case(
        "processing.features.STFT", {"sample_rate": 16000, "pad_mode": "reflect"}, **WAVEFORM
    ),
    "Deltas": Case("processing.features.Deltas", {"input_size": 8}),
    "ContextWindow": Case("processing.features.ContextWindow", {"right_frames": 3}),
    "InputNormalization": Case(
        "processing.features.InputNormalization", {"norm_type": "sentence"}, run=normalise
    ),
    "ConvBlock": Case(
        MODELS + "convolution.ConvBlock", {"num_layers": 2, "out_channels": 4, "stride": 2, **SHAPE}
    ),
    "ConvolutionBranch": Case(
        ATTENTION + "Branchformer.ConvolutionBranch",
        {"input_size": 8, "linear_units": 16, "use_linear_after_conv": True},
    ),
    "BranchformerEncoderLayer": Case(
        ATTENTION + "Branchformer.BranchformerEncoderLayer", BRANCH, run=with_mask
    ),
    "ConformerEncoderLayer": Case(
        ATTENTION + "Conformer.ConformerEncoderLayer", CONFORMER | {"causal": True}, run=with_mask
    ),
    "ConvolutionModule": Case(
        ATTENTION + "Conformer.ConvolutionModule", {"input_size": 8}, run=masked_module
    ),
    "TransformerEncoderLayer": Case(
        ATTENTION + "Transformer.TransformerEncoderLayer", CNN_FFN, run=with_mask
    ),
    "TDNNBlock": Case(ECAPA + "TDNNBlock", BLOCK, **CHANNELS_FIRST),
    "SERes2NetBlock": Case(ECAPA + "SERes2NetBlock", BLOCK, **CHANNELS_FIRST),
    "AttentiveStatisticsPooling": Case(
        ECAPA + "AttentiveStatisticsPooling", {"channels": 8}, **CHANNELS_FIRST
    ),
    "CRDNN-LSTM": Case(
        MODELS + "CRDNN.CRDNN",
        CRDNN | {"rnn_class": RNN.LSTM, "using_2d_pooling": True, "time_pooling": False},
    ),
    **{
        name: Case(f"nnet.RNN.{name}", RECURRENT, run=by_keyword)
        for name in ("RNN", "GRU", "LSTM", "LiGRU", "SLiGRU")
    },
}

for kind in ("regularMHA", "RelPosMHAXL", "hypermixing", "RoPEMHA"):
    for encoder in ("branchformer", "conformer", "transformer", "conformer-chunks"):
        if kind == "RoPEMHA" and (encoder == "branchformer" or not hasattr(attention, kind)):
            continue  # Stock has no such model.
        CASES[f"{encoder}-{kind}"] = Case(
            ATTENTION + "TransformerASR.TransformerASR",
            ASR | {"encoder_module": encoder.split("-")[0], "attention_type": kind},
            run=encode_in_chunks if "chunks" in encoder else encode,
        )

INVARIANT = list(CASES)
TAKE_LENGTHS = with_lengths, by_keyword, after_flag, encode, decode_too, normalise
