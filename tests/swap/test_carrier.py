"""Lengths on a tensor, through what recipes do between their modules."""

import copy
import io
from functools import partial

import pytest
import speechbrain as sb
import torch
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
from speechbrain.nnet.losses import ctc_loss
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

import robust_sb
from robust_sb import carry
from robust_sb.dataio.batch import PaddedBatch
from robust_sb.swap.cargo import carry_both
from robust_sb.swap.carrier import plain
from tests.swap.support import SIZES, assert_rows_equal_alone, batch, counts_of

KEPT = {
    "to": (lambda x: x.to(torch.float64).float().contiguous(), 1),
    "clone": (lambda x: x.clone().detach(), 1),
    "arithmetic": (lambda x: (2 * x - 1).abs().log1p() / torch.ones(4, device=x.device), 1),
    "in place": (lambda x: x.clone().mul_(2), 1),
    "two carriers": (lambda x: torch.cat([x, x * x], -1), 1),
    "transpose": (lambda x: x.transpose(1, 2), 2),
    "reshape": (lambda x: x.reshape(*x.shape[:2], 2, 2).flatten(2), 1),
    "channel": (lambda x: x[..., 0].unsqueeze(1), 2),
    "softmax": (lambda x: F.dropout(x.log_softmax(-1), 0.0), 1),
    "sum over features": (lambda x: x.pow(2).sum(-1), 1),
    "stacked and taken": (lambda x: torch.stack([x, x])[1], 1),
    "deepcopy": (copy.deepcopy, 1),
}
LOST = {
    "flip": lambda x: x.flip(1),
    "sub": lambda x: x - x.mean(1, keepdim=True),
    "getitem": lambda x: x[:, 2:],
    "cat": lambda x: torch.cat([x, x], 1),
}


@pytest.mark.parametrize("name", KEPT)
def test_lengths_survive_what_treats_each_frame_by_itself(name, device):
    operation, dim = KEPT[name]
    x, lengths = batch(4, fill=0)
    y = operation(carry(x.to(device), lengths))
    assert counts_of(y, dim) == list(SIZES)
    assert_close(plain(y).cpu(), operation(x))


def test_a_repeated_batch_has_repeated_lengths():
    x = carry(*batch(4))
    assert counts_of(torch.cat([x, x + 1])) == list(SIZES) * 2


@pytest.mark.parametrize("name", LOST)
def test_lengths_that_are_lost_are_warned_of_with_the_operator(name, caplog):
    conv = robust_sb.Conv1d(4, 3, in_channels=4, length_aware=True)
    x, lengths = batch(4, fill=0)
    y = LOST[name](carry(x, lengths))
    with pytest.raises(ValueError, match="were lost at"):
        robust_sb.lengths_of(y)
    conv(y)
    assert "no lengths, which were lost at `" in caplog.text


def test_a_front_end_called_with_no_lengths_is_exact_and_tells_the_new_ones(device):
    stock = ConvolutionFrontEnd((2, 20, 4), 2, 1, (3, 3), strides=(2, 2)).eval().to(device)
    model = robust_sb.convert(copy.deepcopy(stock), length_aware=True)
    x, lengths = batch(4)
    y = model(carry(x, lengths).to(device))
    assert counts_of(y) == [(n + 3) // 4 for n in SIZES]
    assert_rows_equal_alone(y, stock, x.to(device))


def test_stocks_loss_and_greedy_decoding_get_exact_counts_from_the_waveforms_lengths():
    sizes = (8100, 1600, 3350, 4950, 6400)
    features = robust_sb.convert(Fbank(n_mels=6), length_aware=True)
    wavs, lengths = batch(sizes=sizes, fill=0)
    frames = torch.tensor([n // 160 + 1 for n in sizes])
    assert ((lengths * frames.max()).round() != frames).any()  # The fault that this mends.

    x, shares = carry_both(wavs, lengths)
    log_probs = features(x).log_softmax(-1)
    tokens, full = torch.tensor([[1, 2]] * len(sizes)), torch.ones(len(sizes))
    losses = plain(ctc_loss(log_probs, tokens, shares, full, 0, "none"))
    hyps = sb.decoders.ctc_greedy_decode(log_probs, shares, 0)
    for row, size in enumerate(sizes):
        alone = Fbank(n_mels=6)(wavs[row : row + 1, :size]).log_softmax(-1)
        expected = ctc_loss(alone, tokens[:1], full[:1], full[:1], 0, "none")
        assert_close(losses[row], expected[0], rtol=1e-4, atol=1e-3)
        assert hyps[row] == sb.decoders.ctc_greedy_decode(alone, full[:1], 0)[0]


def test_gradients_pass_through_a_carrier_and_through_an_autograd_function():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    x, lengths = batch(4, fill=0)
    (Twice.apply(carry(x.requires_grad_(), lengths)) * 3).sum().backward()
    assert_close(x.grad, torch.full_like(x, 6))


def test_a_saved_carrier_loads_as_a_plain_tensor():
    x, lengths = batch(4, fill=0)
    torch.save(carry(x, lengths), file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert type(loaded) is torch.Tensor and loaded.equal(x)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_length_aware_batch_carries_its_lengths_out_of_a_loader(workers):
    examples = [{"sig": torch.ones(n), "tokens": torch.ones(n).long()} for n in SIZES]
    collate = partial(PaddedBatch, length_aware=True)
    (loaded,) = DataLoader(examples, len(SIZES), collate_fn=collate, num_workers=workers)
    assert counts_of(loaded.to("cpu").sig.data) == list(SIZES)
    assert type(loaded.tokens.data) is type(PaddedBatch(examples).sig.data) is torch.Tensor
