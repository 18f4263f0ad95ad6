"""The stock modules that the benchmark measures, and how each becomes a timed step."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.convolution import ConvolutionalSpatialGatingUnit
from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN
from speechbrain.lobes.models.transformer.Branchformer import BranchformerEncoderLayer
from speechbrain.lobes.models.transformer.Conformer import ConvolutionModule
from speechbrain.lobes.models.transformer.Transformer import TransformerEncoderLayer
from speechbrain.nnet.attention import RelPosEncXL
from speechbrain.nnet.CNN import Conv1d
from torch import Tensor, nn

import robust_sb
from benchmarks.timing import Step
from benchmarks.workloads import front_end, small_recogniser

Call = Callable[[Any, Tensor, Tensor], Tensor]


def optional_lengths(model: Any, x: Tensor, lengths: Tensor) -> Tensor:
    return model(x, lengths) if getattr(model, "length_aware", False) else model(x)


def with_lengths(model: Any, x: Tensor, lengths: Tensor) -> Tensor:
    return model(x, lengths)


def padding_mask(x: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(x.size(1), device=x.device) >= (lengths * x.size(1)).round().unsqueeze(1)


@dataclass
class Workload:
    """A stock module and its input. The rows' lengths fall evenly from full to half."""

    stock: nn.Module
    shape: tuple[int, ...]
    call: Call = optional_lengths

    def models(self) -> dict[str, Any]:
        return {
            "stock": self.stock,
            "ours": robust_sb.convert(copy.deepcopy(self.stock)),
            "ours, length-aware": robust_sb.convert(copy.deepcopy(self.stock), length_aware=True),
        }

    def steps(self, models: dict[str, Any], device: torch.device, train: bool) -> dict[str, Step]:
        """One forward pass for each model, with a backward pass if ``train``. A GPU uses bf16."""
        x = torch.randn(self.shape, device=device, requires_grad=len(self.shape) > 2)
        lengths = torch.linspace(1, 0.5, len(x), device=device)
        autocast = torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")
        with torch.no_grad(), autocast:
            y = self.call(self.stock.to(device), x, lengths)
        upstream = torch.randn(y.shape, device=device, dtype=y.dtype)

        def step_of(model: nn.Module) -> Step:
            model.to(device).train(train)
            leaves = [leaf for leaf in (x, *model.parameters()) if leaf.requires_grad]

            def step() -> None:
                with torch.set_grad_enabled(train), autocast:
                    y = self.call(model, x, lengths)
                if y.requires_grad:
                    torch.autograd.grad(y, leaves, upstream)

            return step

        return {name: step_of(model) for name, model in models.items()}


class ZeroPaddedUnit(nn.Module):
    """The gating unit around a plain, zero-padded ``torch.nn.Conv1d``, as ESPnet has it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width // 2)
        self.conv = nn.Conv1d(width // 2, width // 2, 31, padding=15, groups=width // 2)

    def forward(self, x: Tensor) -> Tensor:
        content, gate = x.chunk(2, dim=-1)
        return content * self.conv(self.norm(gate).mT).mT


def gating_unit(*shape: int) -> Workload:
    return Workload(ConvolutionalSpatialGatingUnit(shape[2]), shape)


def branchformer_layer(batch: int, frames: int) -> Workload:
    positions = RelPosEncXL(512)(torch.empty(1, frames, 512))

    def call(layer: Any, x: Tensor, lengths: Tensor) -> Tensor:
        return layer(x, None, padding_mask(x, lengths), positions.to(x.device))[0]

    return Workload(BranchformerEncoderLayer(512, 8, dropout=0.1), (batch, frames, 512), call)


def other_tuned() -> dict[str, Workload]:
    def masked(module: Any, x: Tensor, lengths: Tensor) -> Tensor:
        return module(x, padding_mask(x, lengths).unsqueeze(-1))

    return {
        "Front end (64, 32)": Workload(front_end(80, (64, 32)), (8, 400, 80)),
        "Front end (16, 16)": Workload(front_end(32, (16, 16)), (32, 80, 32)),
        "Conformer convolution": Workload(ConvolutionModule(256), (8, 200, 256), masked),
        "Small recogniser": Workload(small_recogniser(), (32, 6400), with_lengths),
    }


def untuned() -> dict[str, Workload]:
    def masked(layer: Any, x: Tensor, lengths: Tensor) -> Tensor:
        return layer(x, None, padding_mask(x, lengths))[0]

    return {
        "Conv1d, kernel 5": Workload(Conv1d(256, 5, in_channels=256), (8, 200, 256)),
        "Fbank": Workload(Fbank(n_mels=80), (8, 64000)),
        "Transformer layer": Workload(TransformerEncoderLayer(1024, 4, 256), (8, 200, 256), masked),
        "ECAPA-TDNN": Workload(ECAPA_TDNN(80), (4, 100, 80), with_lengths),
    }
