"""A module that gets lengths in its own way is exact with no `carry`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import robust_sb
from robust_sb import carry
from robust_sb.ragged.relative import carry_both
from robust_sb.ragged.tensor import plain
from tests.swap.support import SIZES, Residual, assert_rows_equal_alone, batch, counts_of

COUNTS = torch.tensor(SIZES)
OWN = torch.arange(24) < COUNTS[:, None]
WAYS = {
    "lengths": COUNTS / 24,
    "feat_lens": COUNTS / 24,
    "input_lengths": COUNTS,
    "ilens": list(SIZES),
    "padding_mask": ~OWN,
    "attention_mask": OWN.long(),
    "x_mask": OWN[:, None].float(),
}


def taking(name, function):
    scope = {"function": function, "nn": nn}
    exec(f"class Own(nn.Module):\n def forward(self, x, {name}): return function(x, {name})", scope)
    return robust_sb.convert(scope["Own"](), length_aware=True)


@pytest.mark.parametrize("layout", ["time second", "time last", "time first"])
@pytest.mark.parametrize("name", WAYS)
def test_lengths_that_the_module_ignores_are_used(name, layout, caplog):
    block, (x, _) = Residual(), batch(4)
    order = {"time second": (0, 1, 2), "time last": (0, 2, 1), "time first": (1, 0, 2)}[layout]
    model = taking(name, lambda x, _: block(x.permute(order)))
    y = model(x.permute(order), WAYS[name])
    assert type(y) is torch.Tensor and not y[~OWN].any() and not caplog.messages
    assert_rows_equal_alone(y, block, x)


@pytest.mark.parametrize("is_carried", [False, True])
@pytest.mark.parametrize("by_mean", [False, True])
def test_a_module_that_masks_by_itself_stays_exact(by_mean, is_carried):
    def pool(x, lens):
        masked = x * (torch.arange(x.size(1)) < (lens * x.size(1)).round()[:, None])[..., None]
        if by_mean:
            return masked.mean(1) / lens[:, None], lens
        return masked.sum(1) / (lens * x.size(1))[:, None], lens

    x, lengths = batch(4, fill=1)
    y, _ = taking("feat_lens", pool)(carry(x, lengths) if is_carried else x, lengths)
    assert_close(plain(y), pool(x, lengths)[0])


def test_relative_lengths_that_a_module_returns_survive_running_row_by_row():
    def halve(x, lens):
        y = x[:, ::2] / x.size(1)
        return y, (lens * x.size(1) / 2).ceil() / y.size(1)

    y, lengths = taking("lens", halve)(*batch(4))
    assert (lengths * y.size(1)).round().tolist() == [(n + 1) // 2 for n in SIZES]


@pytest.mark.parametrize("name", ["gains", "labels", "token_lens", "attn_mask"])
def test_what_only_looks_like_lengths_changes_nothing(name):
    x = torch.randn(5, 5, 4)
    value = {"labels": torch.tensor([5, 1, 2, 3, 4]), "attn_mask": torch.ones(5, 5).tril().bool()}
    model = taking(name, lambda x, _: x.mean(1))
    assert_close(model(x, value.get(name, torch.tensor([1, 0.2, 0.4, 0.6, 0.8]))), x.mean(1))


def test_pooled_features_are_not_cut_by_lengths_that_come_along():
    linear, x = nn.Linear(24, 2), torch.randn(5, 24)
    assert_close(taking("lens", lambda x, _: linear(x))(x, COUNTS / 24), linear(x))


@pytest.mark.parametrize("is_ours", [False, True])
@pytest.mark.parametrize("how", ["a frame less", "halved in place"])
def test_explicit_lengths_win(how, is_ours):
    conv = robust_sb.Conv1d(4, 3, in_channels=4, length_aware=True)
    model = conv if is_ours else taking("lengths", lambda x, _: copy.copy(conv)(x))
    x, lengths = carry_both(*batch(4, sizes=(24, 10)))
    lengths = plain(lengths) - 1 / 24 if how == "a frame less" else lengths.mul_(0.5)
    assert counts_of(model(x, lengths)) == ([23, 9] if how == "a frame less" else [12, 5])


@pytest.mark.parametrize("is_ours", [False, True])
def test_the_lengths_that_a_batch_began_with_are_corrected_at_a_later_stage(is_ours):
    conv = robust_sb.Conv1d(4, 3, in_channels=4, length_aware=True)
    model = conv if is_ours else taking("lengths", lambda x, _: x)
    x, lengths = batch(4)
    assert counts_of(model(carry(x, lengths)[:, ::8], lengths)) == [3, 2, 3, 2, 2]
