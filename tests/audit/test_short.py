"""A converted model of any class takes one short clip, with or without lengths."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchaudio
from torch import nn
from torch.testing import assert_close

import robust_sb
from robust_sb import carry
from robust_sb.audit.short import Extension
from robust_sb.ragged.tensor import plain
from tests.audit import idioms
from tests.swap.support import Apply, assert_rows_equal_alone, batch

every_choice = pytest.mark.parametrize("length_aware", [None, False, True])


def converted(model, length_aware=True):
    return robust_sb.convert(copy.deepcopy(model), length_aware=length_aware)


@every_choice
@pytest.mark.parametrize("rows", [1, 3])
def test_a_short_clip_is_extended_to_the_least_that_runs(length_aware, rows, caplog, device):
    stock = nn.Conv1d(4, 16, 31, padding=15, padding_mode="reflect").to(device)
    model = converted(stock, length_aware)
    for size in 1, 15, 3, 16:
        x = torch.randn(rows, 4, size).to(device)
        assert_close(model(x).cpu(), stock(F.pad(x, (0, 16 - size)))[..., :size].cpu())
    assert caplog.text.count("Conv1d needs 16 frames or samples") == 1


@every_choice
@pytest.mark.parametrize("shape", [(50,), (1, 50), (2, 1, 1)])
def test_an_axis_that_only_happens_to_be_as_long_is_not_cut(length_aware, shape):
    stock, x = torchaudio.transforms.Spectrogram(400), torch.randn(shape)  # It has 201 bins.
    assert_close(converted(stock, length_aware)(x), stock(F.pad(x, (0, 201 - shape[-1]))))


@every_choice
def test_a_part_and_a_method_take_a_short_clip_too(length_aware):
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Conv1d(4, 2, 9)

        def encode(self, x):
            return self.encoder(x).tanh()

    stock, x = Coder(), torch.randn(1, 4, 2)
    model = converted(stock, length_aware)
    assert_close(model.encode(x), stock.encode(F.pad(x, (0, 7))))
    assert_close(model.encoder(x), stock.encoder(F.pad(x, (0, 7))))


@every_choice
@pytest.mark.parametrize(("kind", "least"), [(idioms.Zipformer, 7), (idioms.Conformer, 7)])
@pytest.mark.parametrize("rows", [1, 2])
def test_the_counts_grow_with_the_clip(length_aware, kind, least, rows):
    stock, x = kind().eval(), torch.randn(rows, 1, 4)
    expected = stock(F.pad(x, (0, 0, 0, least - 1)), torch.full((rows,), least))
    counts = torch.ones(rows, dtype=torch.long)
    assert_close(converted(stock, length_aware)(x, x_lens=counts), expected)
    assert counts.tolist() == [1] * rows


def test_a_mask_grows_and_other_arguments_do_not():
    class Speaker(nn.Module):
        def forward(self, x, padding_mask, speaker, voice):
            y = F.pad(x.masked_fill(padding_mask[..., None], 9).mT, (2, 2), "reflect").mT
            return y[:, 2:-2] + y.mean(1, True) * speaker + voice

    x, others = torch.randn(1, 1, 4), (torch.tensor([1]), torch.randn(1, 1, 1))
    expected = Speaker()(F.pad(x, (0, 0, 0, 2)), torch.zeros(1, 3).bool(), *others)
    assert_close(converted(Speaker())(x, torch.zeros(1, 1).bool(), *others), expected[:, :1])


@pytest.mark.parametrize("function", [lambda x: x.topk(5, 1).values, lambda x: x[:, 4]])
def test_an_error_in_other_words_counts_if_any_longer_clip_runs(function):
    x = torch.randn(1, 2, 3)
    assert_close(converted(Apply(function))(x), function(F.pad(x, (0, 0, 0, 3))))


@pytest.mark.parametrize(
    ("model", "shape"),
    [(nn.Linear(8, 2), (1, 3, 5)), (nn.Conv1d(8, 2, 3), (1, 5, 1)), (nn.BatchNorm1d(5), (1, 5))],
)
def test_input_of_the_wrong_shape_still_raises_stocks_error(model, shape):
    with pytest.raises((RuntimeError, ValueError)) as stocks:
        model(torch.randn(shape))
    with pytest.raises(stocks.type) as ours:
        converted(model)(torch.randn(shape))
    assert str(ours.value) == str(stocks.value)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("eps", [1e-3, 0])
def test_one_frame_has_finite_outputs_and_gradients_on_each_rung(eps, by_row):
    model, sizes = converted(idioms.Standardised(eps, by_row)), [9, 1, 4]
    x = batch(4, sizes=sizes, fill=0)[0]
    y = model(carry(x, num_frames=sizes))
    assert_rows_equal_alone(y, model, x, sizes)
    (
        sum(plain(y)[row, :n].sum() for row, n in enumerate(sizes)) + model(x[1:2, :1]).sum()
    ).backward()
    assert model.gain.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_kaldis_fbank_takes_300_samples():
    def embed(x):
        frames = torch.stack([torchaudio.compliance.kaldi.fbank(row[None]) for row in x])
        return torch.cat([frames.mean(1), frames.std(1)], 1)

    model, sizes = converted(Apply(embed)), [1000, 300]
    x = batch(sizes=sizes, fill=0)[0]
    y = plain(model(carry(x, num_frames=sizes)))
    assert_close(y[1, :23], embed(F.pad(x[1:, :300], (0, 100)))[0, :23])
    assert y[1, 23:].eq(0).all() and y[1:].equal(model(x[1:, :300]))


@every_choice
def test_nan_from_another_cause_costs_no_second_call(length_aware):
    model, calls = converted(Apply(torch.log), length_aware), []
    model.register_forward_hook(lambda *_: calls.append(1))
    assert model(-torch.ones(1, 2, 3)).isnan().all() and len(calls) == 1


def test_a_short_batch_trains_a_batch_norm_once():
    model = converted(nn.Sequential(nn.ReflectionPad1d(3), nn.BatchNorm1d(4)))
    x = batch(4, sizes=[2, 1], fill=0)[0].mT
    assert plain(model(carry(x, num_frames=[2, 1], dim=2))).isfinite().all()
    assert model[1].num_batches_tracked == 1


def test_the_short_rows_of_a_batch_share_one_search_for_the_least_length(monkeypatch):
    stock, searches, find = nn.Conv1d(2, 2, 9), [], Extension.find
    monkeypatch.setattr(Extension, "find", lambda *args: searches.append(1) or find(*args))
    model, sizes = robust_sb.convert(nn.Sequential(stock), length_aware=True), (12, 3, 8, 1, 5)
    x = torch.randn(5, 2, 12)
    y = plain(model(robust_sb.carry(x, num_frames=sizes, dim=2)))
    assert len(searches) == 1
    for row, size in enumerate(sizes[1:], 1):
        extended = nn.functional.pad(x[row, :, :size], (0, 9 - size))
        assert_close(y[row, :, :1], nn.functional.conv1d(extended, stock.weight, stock.bias))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("length_aware", [False, True])
def test_a_row_of_one_frame_does_not_make_the_padding_count(length_aware):
    class Pooling(nn.Module):
        def forward(self, x, lens):
            rows = [x[row, :count] for row, count in enumerate(lens)]
            return torch.stack([torch.cat([row.mean(0), row.std(0)]) for row in rows])

    x, lens = torch.randn(3, 9, 2), torch.tensor([9, 1, 4])
    assert_close(converted(Pooling(), length_aware)(x, lens), Pooling()(x, lens).nan_to_num())


def test_a_mask_does_not_hide_an_error_that_no_length_mends():
    class Masked(nn.Module):
        def forward(self, x, mask):
            raise ValueError("Mine.")

    with pytest.raises(ValueError, match="Mine"):
        converted(Masked())(torch.randn(1, 3, 5), torch.ones(1, 3).bool())


def test_a_short_row_that_cannot_run_by_itself_is_named():
    class Cached(nn.Conv1d):
        def forward(self, x):
            return super().forward(x), object()

    model = robust_sb.convert(Cached(2, 2, 5).eval(), length_aware=True, strict=True)
    model(carry(torch.randn(2, 2, 9), num_frames=[9, 6], dim=2))
    with pytest.raises(robust_sb.InexactError, match="a row is too short for it"):
        model(carry(torch.randn(2, 2, 9), num_frames=[9, 3], dim=2))
