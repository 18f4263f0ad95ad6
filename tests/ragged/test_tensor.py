"""Lengths on a tensor, through what recipes do between their modules."""

import copy
import io
import json
import pickle
from functools import partial
from unittest import mock

import numpy as np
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
from robust_sb.ragged.relative import carry_both
from robust_sb.ragged.tensor import plain
from robust_sb.swap.brain import carrying_lengths
from tests.swap.support import SIZES, Residual, assert_rows_equal_alone, batch, counts_of


def test_a_repeated_batch_has_repeated_lengths():
    x = carry(*batch(4))
    assert counts_of(torch.cat([x, x + 1])) == list(SIZES) * 2


def test_lost_lengths_are_said_once_and_again_to_a_model_that_has_not_heard(caplog):
    for count in 1, 2:
        conv = robust_sb.Conv1d(4, 3, in_channels=4, length_aware=True)
        for _ in range(2):
            conv(y := carry(*batch(4, fill=0)).flip(1))
        assert len(caplog.messages) == count and "`flip` moves frames" in caplog.messages[-1]
    with pytest.raises(ValueError, match=r"were lost at .*test_tensor\.py"):
        robust_sb.lengths_of(y)


@pytest.mark.parametrize("move", [lambda x: x.flip(1), lambda x: torch.cat([x, x], 1)])
def test_code_that_moves_its_own_mask_with_the_frames_stays_right(move):
    x, lengths = batch(4, fill=5)
    mask = move(torch.arange(24) < torch.tensor(SIZES)[:, None])[..., None]
    assert_close(plain((move(carry(x, lengths)) * mask).sum(1)), (move(x) * mask).sum(1))


@pytest.mark.parametrize(
    "pick", [slice(2, 3), slice(None, None, 2), [3, 0, 0], [True, False] * 2 + [True]]
)
def test_rows_that_are_picked_keep_their_own_lengths(pick):
    x, lengths = batch(4)
    expected = torch.stack([row[:n].mean(0) for row, n in zip(x, SIZES, strict=True)])[pick]
    assert_close(plain(carry(x, lengths)[pick].mean(1)), expected)


def test_rows_that_are_assigned_bring_their_lengths():
    x, order = carry(*batch(4)), [1, 0, 4, 3, 2]
    x[:] = x[order]
    assert counts_of(x) == [SIZES[i] for i in order]
    x[0] = x[1]
    assert counts_of(x)[:2] == [SIZES[0]] * 2 and x.mean(1).isfinite().all()


def test_reductions_and_losses_over_the_whole_batch_cover_own_frames():
    x, lengths = batch(4)
    own, ragged = torch.cat([row[:n] for row, n in zip(x, SIZES, strict=True)]), carry(x, lengths)
    for function in (
        *(torch.mean, torch.std, torch.max, torch.median, torch.norm),
        lambda x: F.l1_loss(x, torch.ones_like(x)),
        lambda x: F.cross_entropy(x.movedim(-1, 1), torch.ones(x.shape[:-1]).long()),
        lambda x: x.flatten(0, -2).var(0),
    ):
        assert_close(plain(function(ragged)), function(own))


def test_a_joint_of_two_ragged_tensors_has_two_ragged_axes():
    others = (3, 5, 1, 2, 5)
    (x, lengths), (y, shares) = batch(4), batch(4, sizes=others)
    joint = (carry(x, lengths)[:, :, None] + carry(y, shares)[:, None]).tanh().mean((1, 2))
    for row, (n, m) in enumerate(zip(SIZES, others, strict=True)):
        assert_close(plain(joint)[row], (x[row, :n, None] + y[row, :m]).tanh().mean((0, 1)))


def test_only_a_size_that_was_read_off_a_ragged_axis_makes_lengths_exact():
    x, lengths = batch(12, sizes=(12, 7, 4))
    x, shares = carry_both(x, lengths)
    assert (shares * x[:, ::5].size(1)).tolist() == [3, 2, 1]
    assert (shares[[2, 0], None] * x[[0, 2], ::5].size(1)).tolist() == [[1], [3]]
    for size in 12, 1.0, x.size(2), x.mean(1).size(1):
        assert_close(shares * size, lengths * size)
    assert_close(plain(shares.mul_(0.5) * x.size(1)), torch.tensor([6, 3.5, 2]))


def test_sizes_are_stored_as_plain_numbers():
    size = carry(*batch(4)).size(1)
    assert type(pickle.loads(pickle.dumps(size))) is int and json.dumps(size) == f"{size}" == "24"


def test_numba_can_ask_for_the_memory():
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        interface = carry(*batch(4)).__cuda_array_interface__
    assert interface["shape"] == (5, 24, 4)


def test_an_empty_row_is_finite():
    x = carry(*batch(4, sizes=(5, 0, 3)))
    for y in (
        x.mean(1),
        x.amax(1),
        x.std(1),
        x.softmax(1).sum(1),
        F.layer_norm(x, x.shape[1:]).sum(1),
    ):
        assert plain(y).isfinite().all()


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
    assert_close(x.grad, 6.0 * (x != 0))


def saved(x):
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "send", [saved, lambda x: pickle.loads(pickle.dumps(x)), copy.copy, torch.Tensor.share_memory_]
)
def test_carried_lengths_arrive(send):
    x, lengths = batch(4)
    y = send(carry(x, lengths, strict=True).mT.flatten(0, 1)).unflatten(0, (len(x), 4)).mT
    assert_rows_equal_alone(y - y.mean(1, True), lambda x: x - x.mean(1, True), x)
    with pytest.raises(robust_sb.InexactError):
        y.flip(1)


def test_lost_lengths_are_still_lost_in_a_pickle():
    with pytest.raises(ValueError, match=r"were lost at .*test_tensor\.py"):
        robust_sb.lengths_of(saved(carry(*batch(4)).flip(1)))


def test_what_a_recipe_saves_of_a_brains_batch_is_plain():
    sig = carrying_lengths(PaddedBatch([{"sig": torch.ones(n, 4)} for n in SIZES])).sig.data
    y = robust_sb.convert(Residual(), length_aware=True)(sig)
    assert counts_of(y) == list(SIZES) and type(saved(y)) is torch.Tensor


def collate(rows):
    x = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"x": carry(x, num_frames=list(map(len, rows)))}


def test_lengths_that_a_collate_fn_carries_leave_its_worker():
    (loaded,) = DataLoader([torch.ones(n) for n in SIZES], 5, collate_fn=collate, num_workers=1)
    assert loaded["x"].mean(1).tolist() == [1] * len(SIZES)


def test_pinning_keeps_the_lengths():
    def pin_memory(x):  # torch's own needs an accelerator.
        return x.clone()

    x = carry(*batch(4))
    assert counts_of(x.__torch_function__(pin_memory, (), (x,))) == list(SIZES)


@pytest.mark.parametrize("form", [list, torch.tensor, np.array, lambda n: torch.tensor(n).int()])
def test_carry_takes_counts(form):
    counts = [2**24 + 3, 2**24 + 1, 1, 0]  # float32 cannot tell the first two apart.
    x = carry(torch.zeros(()).expand(4, 1, counts[0]), num_frames=form(counts), dim=-1)
    assert x.size(2).counts == counts


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lengths": [1, 1], "num_frames": [3, 3]}, "not both"),
        ({"lengths": [3, 2]}, "pass counts as num_frames"),
        ({"num_frames": [3, 4]}, r"num_frames\[1\] is 4.* 0 to 3.* dim"),
        ({"num_frames": [1.0, 0.5]}, "whole number"),
        ({"num_frames": [3, -1]}, "whole number"),
        ({"num_frames": [3]}, "one value per row"),
    ],
)
def test_carry_refuses_what_cannot_be_lengths(given, message):
    with pytest.raises(ValueError, match=message):
        carry(torch.ones(2, 3, 5), **given)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_length_aware_batch_carries_its_lengths_out_of_a_loader(workers):
    examples = [{"sig": torch.ones(n), "tokens": torch.ones(n).long()} for n in SIZES]
    collate = partial(PaddedBatch, length_aware=True)
    (loaded,) = DataLoader(examples, len(SIZES), collate_fn=collate, num_workers=workers)
    assert counts_of(loaded.to("cpu").sig.data) == list(SIZES)
    assert type(loaded.tokens.data) is type(PaddedBatch(examples).sig.data) is torch.Tensor
