import copy
import itertools
import pickle

import pytest
import torch
from speechbrain import decoders as stock
from speechbrain.lobes.models.RNNLM import RNNLM
from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
from speechbrain.lobes.models.transformer.TransformerLM import TransformerLM
from speechbrain.nnet.linear import Linear
from speechbrain.nnet.RNN import AttentionalRNNDecoder

from robust_sb import convert, decoders
from robust_sb.swap.conversion import REGISTRY

WIDTH, VOCAB, BOS, EOS = 8, 8, 1, 2
TOKENS = "-^$ six?"
STOCK = {ours: theirs for theirs, ours in REGISTRY.items()}
CLASSES = {
    "transformer-beam": decoders.S2STransformerBeamSearcher,
    "rnn-beam": decoders.S2SRNNBeamSearcher,
    "transformer-greedy": decoders.S2STransformerGreedySearcher,
    "rnn-greedy": decoders.S2SRNNGreedySearcher,
}
BEAM, GREEDY = list(CLASSES)[:2], list(CLASSES)[2:]
every_searcher = pytest.mark.parametrize("kind", CLASSES)

# Greedy search once lost its last token and could not sample; both changed with this class's name.
MODERN_GREEDY = hasattr(stock, "S2STransformerGreedySearcher")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def randomised(module):
    for weight in module.parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.6)
    return module.eval()


def make_scorer(ctc=0.0, blank=0, window=0, partial=False, lm=None, coverage=0.0):
    weights, full, partials = {}, [], []
    if ctc:
        weights["ctc"] = ctc
        scorer = stock.CTCScorer(randomised(Linear(VOCAB, input_size=WIDTH)), blank, EOS, window)
        (partials if partial else full).append(scorer)
    if lm == "rnnlm":
        full.append(stock.RNNLMScorer(RNNLM(VOCAB, 4, rnn_neurons=4, return_hidden=True)))
    if lm == "transformerlm":
        full.append(stock.TransformerLMScorer(TransformerLM(VOCAB, WIDTH, 2, 1, d_ffn=8)))
    if lm:
        weights[lm] = 0.5
    if coverage:
        weights["coverage"] = coverage
        full.append(stock.CoverageScorer(VOCAB))
    return stock.ScorerBuilder(weights, full, partials)


def build(kind, robust=True, scorer=None, attention="location", seed=0, **options):
    """A searcher on stock models, whose weights depend only on ``seed``."""
    torch.manual_seed(seed)
    head = randomised(Linear(VOCAB, input_size=WIDTH))
    if kind.startswith("rnn"):
        decoder = AttentionalRNNDecoder(
            "gru", attention, WIDTH, WIDTH, 1, WIDTH, WIDTH, channels=2, kernel_size=2
        )
        embedding = torch.nn.Embedding(VOCAB, WIDTH)
        parts = {"embedding": embedding, "decoder": randomised(decoder), "linear": head}
    else:
        model = TransformerASR(VOCAB, WIDTH, WIDTH, 2, 1, 1, 8, max_length=64, causal=False)
        parts = {"modules": [randomised(model), head]}
    settings = {"bos_index": BOS, "eos_index": EOS, "min_decode_ratio": 0, "max_decode_ratio": 1}
    if kind in BEAM:
        settings |= {"beam_size": 3, "scorer": scorer and make_scorer(**scorer)}
    return (CLASSES[kind] if robust else STOCK[CLASSES[kind]])(**parts, **settings | options)


class Speller(torch.nn.Module):
    """A decoder that spells one text. In a row whose first state is 1 it gives ``junk`` midway."""

    def __init__(self, text, junk):
        super().__init__()
        self.tokens = torch.tensor([TOKENS.index(letter) for letter in text] + [EOS] * 64)
        self.junk = junk

    def decode(self, prefix, enc_states, enc_lens):
        logits = 20 * torch.eye(VOCAB)[self.tokens[: prefix.size(1)]].repeat(len(prefix), 1, 1)
        logits[enc_states[:, 0, 0] == 1, 2:] = self.junk
        return logits, None


class PassThrough(torch.nn.Identity):
    w = torch.nn.Linear(1, VOCAB)


def speller(kind, robust=True, text=" six", junk=0.0, **options):
    searcher = build(kind, robust, **options)
    searcher.model, searcher.fc = Speller(text, junk), PassThrough()
    return searcher


def spell(hyps):
    return ["".join(TOKENS[token] for token in hyp) for hyp in hyps]


def padded(frames, time=None, junk=torch.nan):
    frames = torch.tensor(frames)
    time = time or int(frames.max())
    states = torch.randn(len(frames), time, WIDTH, generator=torch.Generator().manual_seed(1))
    states[torch.arange(time) >= frames[:, None]] = junk
    return states, frames / time


def by_row(result):
    """For each row, its hypotheses as token lists and their scores."""
    hyps, lengths, scores, _ = result
    if isinstance(hyps, list):
        return [([hyp], score.sum()) for hyp, score in zip(hyps, scores, strict=True)]
    sizes = (lengths * hyps.size(2)).round().long()
    return [
        ([hyp[:size].tolist() for hyp, size in zip(*row, strict=True)], score)
        for *row, score in zip(hyps, sizes, scores, strict=True)
    ]


def alone(searcher, states, frames):
    return [
        by_row(searcher(row[None, :size], torch.ones(1)))[0]
        for row, size in zip(states, frames, strict=True)
    ]


def assert_same(actual, expected):
    assert [hyps for hyps, _ in actual] == [hyps for hyps, _ in expected]
    scores = [[score for _, score in rows] for rows in (actual, expected)]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=1e-5)


BEAM_SETTINGS = {
    "plain": {},
    "limits": {"min_decode_ratio": 0.4, "max_decode_ratio": 0.7, "using_eos_threshold": False},
    "topk": {"return_topk": True, "topk": 3, "length_normalization": False},
    "ctc": {"scorer": {"ctc": 0.4}, "return_topk": True, "topk": 2},
    "ctc-only": {"scorer": {"ctc": 1.0}},
    "last-blank": {"scorer": {"ctc": 0.6, "blank": VOCAB - 1}},
    "window": {"scorer": {"ctc": 0.4, "window": 2}},
    "partial-window": {"scorer": {"ctc": 0.4, "window": 3, "partial": True, "blank": 4}},
    "rnnlm-coverage": {"scorer": {"lm": "rnnlm", "coverage": 1.5}},
    "transformerlm-ctc": {"scorer": {"lm": "transformerlm", "ctc": 0.3, "partial": True}},
}
CASES = {
    **{f"{k}-{name}": (k, s) for k, (name, s) in itertools.product(BEAM, BEAM_SETTINGS.items())},
    "rnn-beam-shift": ("rnn-beam", {"using_max_attn_shift": True, "max_attn_shift": 4}),
    "rnn-beam-keyvalue": ("rnn-beam", {"attention": "keyvalue", "scorer": {"coverage": 1.0}}),
    **{kind: (kind, {}) for kind in GREEDY},
    **{f"{kind}-limits": (kind, {"min_decode_ratio": 0.3}) for kind in GREEDY},
}
every_case = pytest.mark.parametrize(("kind", "settings"), CASES.values(), ids=CASES)


def skip_where_stock_loses_a_token(kind):
    if kind in GREEDY and not MODERN_GREEDY:
        pytest.skip("This SpeechBrain's greedy search loses the last token.")


@every_case
def test_each_row_equals_the_utterance_alone(kind, settings):
    frames = [12, 0, 1, 3, 7]
    states, lengths = padded(frames, time=15)
    searcher = build(kind, length_aware=True, min_step_limit=5, **settings)
    assert_same(by_row(searcher(states, lengths)), alone(searcher, states, frames))


@every_case
def test_each_row_equals_stock_alone(kind, settings):
    skip_where_stock_loses_a_token(kind)
    frames = [5, 11, 8]
    states, lengths = padded(frames, junk=1e4)
    searcher = build(kind, length_aware=True, min_step_limit=1, **settings)
    expected = alone(build(kind, robust=False, **settings), states, frames)
    assert_same(by_row(searcher(states, lengths)), expected)


@every_case
def test_defaults_equal_stock(kind, settings):
    skip_where_stock_loses_a_token(kind)
    # With another blank than 0, stock misreads padding.
    batch = padded([15, 15] if settings.get("scorer", {}).get("blank") else [15, 6], junk=3.0)
    ours, theirs = (build(kind, robust, **settings)(*batch) for robust in (True, False))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@every_searcher
def test_the_step_limit_comes_from_each_row_not_from_the_padding(kind):
    frames = [30, 11]
    states, lengths = padded(frames, junk=0.0)
    ours, theirs = build(kind, length_aware=True), build(kind, robust=False)
    for searcher in (ours, theirs):
        searcher.fc.w.bias[EOS] = -100
    assert by_row(theirs(states, lengths))[1][0] != alone(theirs, states, frames)[1][0]
    assert_same(by_row(ours(states, lengths)), alone(ours, states, frames))


@every_searcher
def test_a_step_limit_of_zero_still_gives_a_hypothesis(kind):
    batch = padded([9])
    with pytest.raises(UnboundLocalError if kind in BEAM else RuntimeError):
        build(kind, robust=False, max_decode_ratio=0.1)(*batch)
    result = by_row(build(kind, max_decode_ratio=0.1)(*batch))
    assert result[0][0][0]
    assert_same(result, by_row(build(kind, max_decode_ratio=1.2, min_step_limit=1)(*batch)))


def test_four_frames_are_enough_for_six(caplog):
    batch = padded([4])
    assert spell(speller("transformer-beam", robust=False)(*batch)[0]) == [" si"]
    assert spell(speller("transformer-beam")(*batch)[0]) == [" six"]
    assert spell(speller("transformer-greedy")(*padded([2]))[0]) == [" six"]
    assert not caplog.records


def test_lengths_that_count_the_end_token_are_accepted(monkeypatch, caplog):
    """SpeechBrain 1.0.1 and 1.0.2 return such lengths."""
    rank = stock.S2SBeamSearcher._get_topk_prediction

    def rank_with_end_token(self, finished):
        hyps, lengths, *rest = rank(self, finished)
        return hyps, lengths + 1 / hyps.size(2), *rest

    monkeypatch.setattr(stock.S2SBeamSearcher, "_get_topk_prediction", rank_with_end_token)
    searcher = speller("transformer-beam", text=" six" * 4, min_step_limit=4)
    assert spell(searcher(*padded([4, 0]))[0]) == [" six", ""]
    assert "step limit" in caplog.text


def test_an_end_that_is_certain_passes_the_eos_threshold():
    batch = padded([12])
    assert spell(speller("transformer-beam", robust=False)(*batch)[0]) != [" six"]
    assert spell(speller("transformer-beam")(*batch)[0]) == [" six"]


@pytest.mark.parametrize(("kind", "kept"), [("transformer-beam", 11), ("transformer-greedy", 12)])
def test_the_user_sets_the_floor_and_hears_when_it_cuts(kind, kept, caplog):
    text = " six" * 4
    assert spell(speller(kind, text=text, min_step_limit=17)(*padded([4]))[0]) == [text]
    assert not caplog.records
    assert spell(speller(kind, text=text, min_step_limit=12)(*padded([4]))[0]) == [text[:kept]]
    assert "min_step_limit" in caplog.text


@pytest.mark.parametrize("kind", BEAM)
@pytest.mark.parametrize("window", [0, 1])
def test_a_prefix_longer_than_the_input_gives_a_hypothesis(kind, window):
    settings = {"scorer": {"ctc": 0.4, "window": window}, "max_decode_ratio": 4, "beam_size": 4}
    with pytest.raises(IndexError):
        build(kind, robust=False, min_decode_ratio=3, **settings)(*padded([2]))
    (hyp,), _, score, _ = build(kind, min_decode_ratio=3, **settings)(*padded([2]))
    assert hyp
    assert score.isfinite()


@pytest.mark.parametrize("kind", BEAM)
def test_a_step_limit_past_the_frames_keeps_to_what_ctc_allows(kind):
    searcher = build(kind, scorer={"ctc": 0.4}, using_eos_threshold=False)
    (hyp,), _, score, _ = searcher(*padded([2]))
    assert len(hyp) <= 2
    assert score > -100


@pytest.mark.parametrize("kind", [*BEAM, "transformer-greedy"])
def test_no_row_need_fill_the_batch(kind):
    states, lengths = padded([12, 12], time=24, junk=0.0)
    with pytest.raises((RuntimeError, AssertionError), match=r"shape|size"):
        build(kind, robust=False, scorer={"ctc": 0.3})(states, lengths)
    searcher = build(kind, scorer={"ctc": 0.3})
    assert_same(by_row(searcher(states, lengths)), alone(searcher, states, [12, 12]))


@every_searcher
def test_a_row_with_no_frames_has_an_empty_hypothesis(kind, caplog):
    states, lengths = padded([12, 0], junk=0.0)
    hyps, _, scores, _ = build(kind, robust=False)(states, lengths)
    assert hyps[1]
    assert scores[1].isnan().any()
    searcher = build(kind)
    full, empty = by_row(searcher(states, lengths))
    assert empty == ([[]], 0)
    assert_same([full], alone(searcher, states[:1], [12]))
    assert "no frames" in caplog.text


@pytest.mark.skipif(not MODERN_GREEDY, reason="This SpeechBrain cannot sample.")
@pytest.mark.parametrize("junk", [-torch.inf, torch.nan])
def test_sampling_with_no_token_left_ends_that_row(junk, caplog):
    states, lengths = padded([9, 9])
    states[1] = 1
    settings = {"junk": junk, "temperature": 0.5}
    with pytest.raises((ValueError, RuntimeError), match=r"logits|probability"):
        speller("transformer-greedy", robust=False, **settings)(states, lengths)
    assert spell(speller("transformer-greedy", **settings)(states, lengths)[0]) == [" six", " s"]
    assert "rows [1]" in caplog.text
    assert "NaN or were all -inf" in caplog.text


@pytest.mark.parametrize("kind", ["transformer-beam", "transformer-greedy"])
@pytest.mark.parametrize("junk", [-torch.inf, torch.nan])
def test_search_with_no_token_left_keeps_the_tokens_so_far(kind, junk, caplog):
    states, lengths = padded([9, 9])
    states[1] = 1
    hyps, _, scores, log_probs = speller(kind, junk=junk)(states, lengths)
    assert spell(hyps) == [" six", " s"]
    assert scores.isfinite().all()
    assert not log_probs.isnan().any()
    assert caplog.text.count("rows [1]") == 1


@every_searcher
def test_a_row_of_nan_leaves_its_mate_alone(kind, caplog):
    states, lengths = padded([12, 12])
    states[0, 3] = torch.nan
    searcher = build(kind, scorer={"ctc": 0.3})
    broken, mate = by_row(searcher(states, lengths))
    assert broken[0] == [[]]
    assert caplog.text.count("rows [0]") == 1
    assert_same([mate], alone(searcher, states[1:], [12]))


@every_searcher
def test_a_converted_searcher_copies_pickles_and_equals_a_built_one(kind):
    scorer = {"ctc": 0.4, "window": 2, "blank": 5}
    batch = padded([13, 4])
    expected = by_row(build(kind, scorer=scorer, length_aware=True)(*batch))
    converted = convert(build(kind, robust=False, scorer=scorer), length_aware=True)
    assert type(converted) is CLASSES[kind]
    for searcher in (converted, copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert_same(by_row(searcher(*batch)), expected)


def test_building_a_searcher_converts_its_scorer_but_not_the_model():
    searcher = build("transformer-beam", scorer={"ctc": 0.3}, length_aware=True)
    assert searcher.scorer.full_scorers["ctc"].length_aware
    assert not any(hasattr(module, "length_aware") for module in searcher.model.modules())


@pytest.mark.parametrize("kind", BEAM)
def test_joint_search_runs_under_bf16_autocast(kind):
    searcher = build(kind, scorer={"ctc": 0.3}, length_aware=True)
    with torch.autocast("cpu", torch.bfloat16):
        hyps, _, scores, _ = searcher(*padded([12, 0, 3]))
    assert [bool(hyp) for hyp in hyps] == [True, False, True]
    assert scores.isfinite().all()


@every_searcher
@pytest.mark.parametrize("lengths", [[9, 4], [1, torch.nan], [1, -0.1], [1]])
def test_bad_lengths_are_refused(kind, lengths):
    with pytest.raises(ValueError, match="lengths"):
        build(kind)(torch.zeros(2, 9, WIDTH), torch.tensor(lengths))


@pytest.mark.parametrize(
    "option", [{"min_step_limit": 0}, {"min_step_limit": 2.5}, {"length_aware": "yes"}]
)
def test_bad_options_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        build("rnn-beam", **option)


@pytest.mark.parametrize("kind", ["transformer-beam", "transformer-greedy"])
def test_a_search_needs_no_float64(kind, device, no_float64):
    searcher, inputs = build(kind), padded([5, 2, 3])
    expected = searcher(*inputs)[0]
    assert searcher.to(device)(*(part.to(device) for part in inputs))[0] == expected
