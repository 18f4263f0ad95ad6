import copy
import re

import pytest
import torch
from speechbrain.decoders import transducer as stock
from speechbrain.lobes.models.RNNLM import RNNLM
from speechbrain.nnet import RNN, embedding
from speechbrain.nnet.transducer.transducer_joint import Transducer_joint
from torch.testing import assert_close

from robust_sb import carry, convert
from robust_sb.decoders import TransducerBeamSearcher
from robust_sb.swap.conversion import revert

COUNTS = [7, 1, 4, 0]
both_searches = pytest.mark.parametrize("beam_size", [1, 3])


def parts(blank_bias=1.5):
    torch.manual_seed(0)
    out = torch.nn.Linear(6, 5)
    out.weight.data *= 3
    out.weight.data[0] = 0
    out.bias.data[0] = blank_bias
    networks = [
        embedding.Embedding(5, 6),
        RNN.LiGRU(6, (1, 1, 6), nonlinearity="tanh", normalization="layernorm").eval(),
    ]
    return networks, Transducer_joint(), [out], 0


def padded():
    x = torch.randn(len(COUNTS), COUNTS[0], 6)
    x[torch.arange(COUNTS[0]) >= torch.tensor(COUNTS)[:, None]] = torch.nan
    return x, torch.tensor(COUNTS) / COUNTS[0]


@pytest.mark.parametrize(("beam_size", "lm_weight"), [(1, 0.0), (3, 0.0), (3, 0.3)])
def test_without_lengths_it_equals_stock(beam_size, lm_weight, caplog):
    lm = RNNLM(5, 4, rnn_neurons=4, rnn_layers=2, dnn_neurons=4, return_hidden=True).eval()
    options = {"beam_size": beam_size, "lm_module": lm, "lm_weight": lm_weight}
    theirs = stock.TransducerBeamSearcher(*parts(), **options)
    ours, x = TransducerBeamSearcher(*parts(), **options), torch.randn(2, 5, 6)
    assert any(theirs(x)[0])
    assert_close(ours(x), theirs(x))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    revert(ours)
    assert_close(ours(x), theirs(x))
    assert not caplog.messages


@both_searches
def test_each_row_gets_what_stock_gives_it_alone(beam_size, caplog):
    theirs = stock.TransducerBeamSearcher(*parts(), beam_size)
    x, lengths = padded()
    alone = [theirs(x[row : row + 1, :count]) for row, count in enumerate(COUNTS)]
    assert [row[0][0] for row in alone] != theirs(x[:1].where(x.isnan(), x))[0]

    ours = TransducerBeamSearcher(*parts(), beam_size)
    converted = convert(copy.deepcopy(theirs), length_aware=True)
    carried = carry(x, lengths)
    for found in ours(x, lengths.tolist()), converted(carried), ours.searcher(carried):
        assert found[0] == [row[0][0] for row in alone]
        assert_close(found[1], torch.stack([row[1] for row in alone]).mean())
        if beam_size > 1:
            assert_close(found[2:], tuple([row[i][0] for row in alone] for i in (2, 3)))
    assert not caplog.messages


def test_a_padded_chunk_leaves_a_stream_where_it_was():
    ours, (x, lengths) = TransducerBeamSearcher(*parts(), 1), padded()
    more, context = torch.randn(4, 3, 6), stock.TransducerGreedySearcherStreamingContext()
    first = ours.transducer_greedy_decode_streaming(carry(x, lengths), context)
    second = ours.transducer_greedy_decode_streaming(more, context)
    whole = torch.cat([x[2:3, : COUNTS[2]], more[2:3]], 1)
    assert [first[2] + second[2]] == stock.TransducerBeamSearcher(*parts(), 1)(whole)[0]


@pytest.mark.parametrize("blank_bias", [-100.0, -torch.inf])
def test_beam_search_ends_where_blank_is_never_among_the_best(blank_bias, caplog):
    searcher = convert(stock.TransducerBeamSearcher(*parts(blank_bias), 2))
    hyps, _, _, scores = searcher(torch.randn(1, 3, 6))
    assert 0 < len(hyps[0]) <= 3 * (searcher.max_expansions + 4)
    assert scores[0][0].isfinite()
    assert len(caplog.messages) == 1
    assert "forced a blank at frame 0" in caplog.text


@both_searches
def test_a_frame_of_nan_gives_no_token_and_a_warning(beam_size, caplog):
    x = torch.randn(2, 3, 6)
    x[1] = torch.nan
    hyps = TransducerBeamSearcher(*parts(), beam_size)(x)[0]
    assert hyps == [*stock.TransducerBeamSearcher(*parts(), beam_size)(x[:1])[0], []]
    assert "rows [1]" in caplog.text


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_length_aware_search_says_when_it_gets_no_lengths(is_lost, caplog):
    x = torch.randn(2, 3, 6)
    searcher = TransducerBeamSearcher(*parts(), 1, length_aware=True)
    searcher(carry(x, [1.0, 0.4]).flip(1) if is_lost else x)
    assert re.search("got 2 rows and no lengths|`flip`.* the lengths are lost", caplog.text)
    assert ("`flip`" in caplog.text) == is_lost


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="max_expansions"):
        TransducerBeamSearcher(*parts(), max_expansions=0)
    with pytest.raises(ValueError, match="relative"):
        TransducerBeamSearcher(*parts())(torch.ones(2, 3, 6), [3, 2])
