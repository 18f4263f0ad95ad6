import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from robust_sb import carry, lengths_of, plan_conversion
from tests.zoo import CASES, FASTSPEECH, MODELS, Case

ALIGNER = {"in_query_channels": 4, "in_key_channels": 8, "attn_channels": 4, "temperature": 0.1}
MODEL = {
    "plain": CASES["FastSpeech2"],
    "aligned": Case(MODELS + "FastSpeech2.FastSpeech2WithAlignment", FASTSPEECH | ALIGNER),
}
SIZES = 12, 6, 6, 9


def pair(name, log_duration=2.0, **options):
    models = MODEL[name].pair(**options)
    for model in models:
        model.durPred.linear.w.bias.data.fill_(log_duration)
    return models


def assert_rows(batched, alone):
    for row, outputs in enumerate(alone):
        for found, expected in zip(batched, outputs, strict=True):
            if expected is not None:
                own = found[row][tuple(slice(size) for size in expected.shape[1:])]
                assert_close(own, expected[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", MODEL)
@pytest.mark.parametrize("has_targets", [False, True])
@torch.no_grad()
def test_every_output_of_a_padded_batch_of_texts_is_stocks_alone(name, has_targets, caplog):
    stock, ours = pair(name, length_aware=True)
    rows = []
    for size in SIZES:
        durations = torch.randint(1, 4, (size,))
        pitch, energy, *mel = torch.randn(6, int(durations.sum()))
        first = durations if name == "plain" else torch.stack(mel, 1)
        rows.append([torch.randint(1, 10, (size,)), *([first, pitch, energy] * has_targets)])
    batch = [pad_sequence(column, batch_first=True) for column in zip(*rows, strict=True)]
    alone = [stock(*(part[None] for part in row)) for row in rows]
    with pytest.raises(AssertionError):
        assert_rows(stock(*batch), alone)
    assert_rows(ours(*batch), alone)
    mel = ours(carry(batch[0].clamp(min=1), torch.tensor(SIZES) / 12), *batch[1:])[0]
    assert (lengths_of(mel) * mel.size(1)).round().tolist() == [row[7].item() for row in alone]
    assert set(plan_conversion(ours).runs.values()) == {"batched"}
    assert not caplog.messages


@pytest.mark.parametrize("name", MODEL)
@pytest.mark.parametrize("length_aware", [False, True])
@torch.no_grad()
def test_one_token_is_spoken_and_no_duration_gives_no_frames(name, length_aware):
    tokens = torch.tensor([[3], [4]])
    model = pair(name, length_aware=length_aware)[1]
    assert model(tokens)[7].min() > 0
    assert model(tokens)[7].tolist() == [model(row[None])[7].item() for row in tokens]
    assert pair(name, -9.0, length_aware=length_aware)[1](tokens)[1].shape == (2, 0, 4)


def test_the_generators_inference_pads_each_row_at_its_own_end():
    stock, ours = CASES["HifiganGenerator"].pair(length_aware=True)
    mel = torch.randn(2, 8, 30)
    alone = stock.inference(mel[1:, :, :10])[0]
    assert_close(ours.inference(carry(mel, [1.0, 1 / 3], 2))[1, :, : alone.size(1)], alone)
