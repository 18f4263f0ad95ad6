"""The Muon optimiser (Jordan et al., 2024), scaled to take AdamW's settings (Liu et al., 2025).

``torch.optim.Muon`` needs torch 2.9 and computes in bf16, which is slow on a CPU without it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
ADAMW_RMS = 0.2  # The typical size of an element of AdamW's update.


class Muon(torch.optim.Optimizer):
    """Nesterov momentum for matrices, with a step of about the same size in every direction."""

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not (state := self.state[weight]):
                    state["mean"] = torch.zeros_like(weight)
                ahead = weight.grad.lerp(state["mean"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
                rate = group["lr"] * ADAMW_RMS * max(weight.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(_orthogonalized(ahead), alpha=rate)
        return loss


def hidden_matrices(transformer: torch.nn.Module) -> list[Tensor]:
    """The weights that Muon suits: a ``TransformerASR``'s linear maps, less the token embedding."""
    return [
        weight
        for name, weight in transformer.named_parameters()
        if weight.dim() == 2 and name.endswith("weight") and "custom_tgt_module" not in name
    ]


def _orthogonalized(matrix: Tensor) -> Tensor:
    """``matrix`` with its singular values brought near 1, by five Newton-Schulz steps."""
    if matrix.size(0) > matrix.size(1):
        return _orthogonalized(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        square = x @ x.T
        x = x.addmm(square.addmm(square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
