"""The recipe's network, from waveforms to log-probabilities."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robust_sb import forward_with_lengths


class Outputs(NamedTuple):
    """The encoder's states and their relative lengths, then CTC and decoder log-probabilities."""

    encoded: Tensor
    lengths: Tensor
    ctc: Tensor
    seq: Tensor | None


class Recognizer(torch.nn.Module):
    """Joins the YAML's layers, stock or robust, into one module for DDP to wrap."""

    def __init__(self, hparams: Mapping[str, Any]) -> None:
        super().__init__()
        self.compute_features = hparams["compute_features"]
        self.normalize = hparams["normalize"]
        self.CNN = hparams["CNN"]
        self.Transformer = hparams["Transformer"]
        self.ctc_lin = hparams["ctc_lin"]
        self.seq_lin: Any = hparams.get("seq_lin")
        self.mask_features = hparams["mask_features"]
        self.augment = hparams["augment"]

    def forward(
        self,
        wavs: Tensor,
        lengths: Tensor | None = None,
        tokens_bos: Tensor | None = None,
        epoch: int | None = None,
    ) -> Outputs:
        """Run ``[batch, samples]`` waveforms. The decoder runs if it is given ``tokens_bos``."""
        if lengths is None:
            lengths = wavs.new_ones(len(wavs))
        if wavs.size(1) == 0:
            wavs, lengths = wavs.new_zeros(len(wavs), 1), torch.zeros_like(lengths)
        feats, lengths = forward_with_lengths(self.compute_features, wavs, lengths)
        feats = self.normalize(feats, lengths, epoch=epoch)
        if self.training and self.augment:
            feats, _ = self.mask_features(feats, lengths)
        src, lengths = forward_with_lengths(self.CNN, feats, lengths)
        visible = lengths
        if not getattr(self.Transformer, "length_aware", False):
            visible = lengths.clamp(min=1 / src.size(1))  # Stock attention needs a frame in a row.
        if tokens_bos is None:
            encoded, seq = self.Transformer.encode(src, visible), None
        else:
            encoded, decoded = self.Transformer(src, tokens_bos, visible)
            seq = self.seq_lin(decoded).float().log_softmax(-1)
        return Outputs(encoded, lengths, self.ctc_lin(encoded).float().log_softmax(-1), seq)
