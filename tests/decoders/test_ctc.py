import pytest
import torch
from speechbrain import decoders as stock

from robust_sb import convert, decoders

SETTINGS = {"blank_index": 0, "vocab_list": ["-", "a", "b", " "], "beam_size": 4, "topk": 2}
pytestmark = pytest.mark.parametrize("name", ["CTCBeamSearcher", "CTCPrefixBeamSearcher"])


def build(module, name, **options):
    return getattr(module, name)(**SETTINGS, **options)


def spelling(*rows):
    tokens = torch.tensor([[SETTINGS["vocab_list"].index(c) for c in row] for row in rows])
    return (20 * torch.eye(4)[tokens]).log_softmax(-1)


def texts(result):
    return [hyps[0].text for hyps in result]


def noise(batch, time):
    return torch.randn(batch, time, 4, generator=torch.Generator().manual_seed(0)).log_softmax(-1)


def test_thirteen_frames_in_22_keep_the_last(name):
    batch = spelling("a" * 12 + "b" + "a" * 9), torch.tensor([13 / 22])
    assert texts(build(stock, name)(*batch)) == ["a"]
    assert texts(build(decoders, name)(*batch)) == ["ab"]
    assert texts(convert(build(stock, name))(*batch)) == ["ab"]


@pytest.mark.parametrize("length_aware", [False, True])
def test_every_length_equals_stock_alone(name, length_aware):
    frames, x = torch.arange(23), noise(23, 22)
    x[torch.arange(22) >= frames[:, None]] = torch.nan
    expected = [build(stock, name)(x[size : size + 1, :size])[0] for size in range(23)]
    assert build(decoders, name, length_aware=length_aware)(x, frames / 22) == expected


def test_a_length_between_frames_is_truncated_as_stock_or_rounded_if_length_aware(name):
    x, lengths = noise(1, 10), torch.tensor([0.67])
    assert build(decoders, name)(x, lengths) == build(stock, name)(x, lengths)
    assert build(decoders, name, length_aware=True)(x, lengths) == build(stock, name)(x[:, :7])


@pytest.mark.parametrize("junk", [torch.nan, -torch.inf])
def test_a_frame_with_no_token_left_ends_that_row(name, junk, caplog):
    x = spelling("abab", "abab")
    x[1, 2] = junk
    assert texts(build(decoders, name)(x)) == ["abab", "ab"]
    assert "rows [1]" in caplog.text


def test_bf16_and_empty_input_are_decoded(name):
    searcher = build(decoders, name)
    assert texts(searcher(spelling("a-ab").bfloat16())) == ["aab"]
    assert texts(searcher(noise(2, 0), torch.zeros(2))) == ["", ""]


@pytest.mark.parametrize("lengths", [[4, 2], [1, torch.nan], [1]])
def test_bad_lengths_are_refused(name, lengths):
    with pytest.raises(ValueError, match="lengths"):
        build(decoders, name)(noise(2, 4), torch.tensor(lengths))
