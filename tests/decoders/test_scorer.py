import pytest
import torch
from speechbrain import decoders as stock

from robust_sb.decoders import CTCScorer

VOCAB, BOS, EOS = 6, 1, 2


def sentence_scores(cls, x, frames, tokens, blank):
    """What the scorer gives each row for ``tokens`` and the end of the sentence."""
    scorer = cls(torch.nn.Identity(), blank, EOS)
    memory, total, last = scorer.reset_mem(x, torch.tensor(frames)), 0, BOS
    steps = []
    for token in [*tokens, EOS]:
        scores, memory = scorer.score(torch.full((len(x),), last), memory, None, None)
        memory = scorer.permute_mem(memory, torch.full((len(x), 1), token))
        total, last = total + scores[:, token], token
        steps.append(total)
    return torch.stack(steps, 1)


def logits(*shape):
    return torch.randn(*shape, VOCAB, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("blank", [0, 3, 5])
@pytest.mark.parametrize("length", [0, 1, 3, 9])
def test_a_sentence_scores_its_ctc_likelihood_or_is_impossible(blank, length):
    frames, x = [6, 0, 1, 4], logits(4, 8)
    tokens = ([4, 4, 5 if blank == 0 else 0] * 3)[:length]
    targets = torch.tensor([*tokens, 4]).expand(4, -1)
    expected = -torch.nn.functional.ctc_loss(
        x.log_softmax(-1).transpose(0, 1), targets, frames, [length] * 4, blank, "none"
    )
    x[torch.arange(8) >= torch.tensor(frames)[:, None]] = torch.nan
    actual = sentence_scores(CTCScorer, x, frames, tokens, blank)[:, -1]
    torch.testing.assert_close(actual.clamp(min=-1e9), expected.clamp(min=-1e9))


def test_padding_is_blank_whatever_the_blank_index():
    x, args = logits(2, 9), ([4, 0], 5)
    expected = sentence_scores(stock.CTCScorer, x[1:, :3], [3], *args)
    assert not torch.allclose(sentence_scores(stock.CTCScorer, x, [9, 3], *args)[1:], expected)
    torch.testing.assert_close(sentence_scores(CTCScorer, x, [9, 3], *args)[1:], expected)


def test_a_prefix_longer_than_the_input_is_impossible():
    args = (logits(1, 2), [2], [3, 4, 3, 4], 0)
    with pytest.raises(IndexError):
        sentence_scores(stock.CTCScorer, *args)
    assert (sentence_scores(CTCScorer, *args) < -1e9).tolist() == [[False] * 2 + [True] * 3]


def test_no_frames_at_all_make_the_empty_sentence_certain():
    assert sentence_scores(CTCScorer, logits(1, 0), [0], [], 0).tolist() == [[0]]


def test_scorer_builder_knows_it_by_name():
    scorer = CTCScorer(torch.nn.Identity(), 0, EOS, length_aware=True)
    assert stock.ScorerBuilder({"ctc": 0.5}, [scorer]).full_scorers == {"ctc": scorer}


@pytest.mark.parametrize("frames", [[5, 1], [4, -1], [4], [4, torch.nan]])
def test_bad_frame_counts_are_refused(frames):
    with pytest.raises(ValueError, match="enc_lens"):
        CTCScorer(torch.nn.Identity(), 0, EOS).reset_mem(logits(2, 4), torch.tensor(frames))
