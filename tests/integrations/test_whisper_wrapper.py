import pytest
import soundfile
import torch
from speechbrain.decoders import seq2seq
from speechbrain.inference.ASR import WhisperASR
from torch.testing import assert_close

import robust_sb
from robust_sb.core.context import working_on
from robust_sb.nnet.containers import LengthsCapableSequential
from robust_sb.ragged.relative import carry_both
from robust_sb.testing import assert_batch_invariant
from tests.integrations import tiny

pytestmark = tiny.needs_whisper

SIZES = (3000, 1)
TOKENS = torch.tensor([[9, 3], [9, 4]])


@pytest.fixture
def build(sources):
    return lambda package, **options: tiny.wrapper(
        package, "Whisper", sources["whisper"], **options
    )


def batch(fill=0.0):
    """The loud row raises the floor of stock's log-mel for the other."""
    x, lengths = tiny.batch(SIZES, fill)
    return x * torch.tensor([[30.0], [0.1]]), lengths


def each_alone(function, x):
    return [function(x[row : row + 1, :size], row) for row, size in enumerate(SIZES)]


@torch.no_grad()
def test_without_length_awareness_it_gives_stocks_keys_and_outputs(build):
    stock, ours, x = build("speechbrain"), build("robust_sb", length_aware=False), batch()[0]
    assert isinstance(ours, type(stock)) and list(ours.state_dict()) == list(stock.state_dict())
    assert_close(ours(x, TOKENS), stock(x, TOKENS), rtol=0, atol=0)


def test_log_mels_do_not_depend_on_the_batch_and_need_lengths_only_for_dirty_padding(build, caplog):
    stock, ours = build("speechbrain"), build("robust_sb", length_aware=True)
    x, lengths = batch()
    alone = torch.cat(each_alone(lambda clip, _: stock._get_mel(clip), x))
    assert (stock._get_mel(x) - alone).abs().max() > 0.1
    assert_close(ours._get_mel(x), alone)
    assert_close(ours._get_mel(robust_sb.carry(batch(1.0)[0], lengths)), alone)
    assert caplog.messages == []


def test_stock_is_found_to_differ_and_ours_is_not_in_its_gradients_either(build):
    model, (x, lengths) = build("speechbrain"), batch()
    with pytest.raises(AssertionError, match="Row 1"):
        assert_batch_invariant(model, x, lengths, fill=0.0, gradients=False)
    robust_sb.convert(model, length_aware=True)
    assert_batch_invariant(model, x, lengths, fill=float("nan"))


@pytest.mark.parametrize("lora", [False, True])
@torch.no_grad()
def test_a_recipes_calls_give_each_row_its_own_logits_and_tokens(build, distribute, lora):
    stock, ours = (
        (tiny.with_lora if lora else tiny.redrawn)(build("speechbrain")) for _ in range(2)
    )
    robust_sb.convert(ours, length_aware=True)
    rows = []
    ours.model.encoder.register_forward_hook(lambda _, args, __: rows.append(len(args[0])))
    x, lengths = batch(float("nan"))
    wavs, wav_lens = carry_both(x, lengths)
    encoded, logits, _ = distribute(ours)(wavs, TOKENS)
    alone = each_alone(lambda clip, row: stock(clip, TOKENS[row : row + 1]), x)
    assert_close(logits, torch.cat([row[1] for row in alone]), rtol=0, atol=1e-4)
    assert rows == [2] and (wav_lens * encoded.size(1)).tolist() == [1500, 1500]

    def search(model, states, lengths):
        options = {"min_decode_ratio": 0.0, "max_decode_ratio": 0.003, "suppress_tokens": "0"}
        return seq2seq.S2SWhisperGreedySearcher(model, **options)(states, lengths)[0]

    expected = [search(stock, row[0], torch.ones(1))[0] for row in alone]
    assert search(ours, encoded.detach(), wav_lens) == expected


@torch.no_grad()
def test_the_encoder_alone_returns_its_layers_with_the_whole_window(build):
    options = {"encoder_only": True, "output_all_hiddens": True, "freeze": True}
    stock, ours = build("speechbrain", **options), build("robust_sb", length_aware=True, **options)
    x, lengths = batch(1.0)
    y = ours(robust_sb.carry(x, lengths))
    tiny.assert_rows_equal(y, stock, x, SIZES)
    assert robust_sb.lengths_of(y).tolist() == [1, 1]


@torch.no_grad()
def test_without_tokens_it_encodes_so_that_it_can_be_measured_and_chained(build):
    ours, (x, lengths) = build("robust_sb"), batch()
    assert ours(x)[1:] == (None, None)
    assert [robust_sb.min_input_length(m, x[1:, :1]) for m in (build("speechbrain"), ours)] == [
        1,
        1,
    ]
    chain = LengthsCapableSequential(robust_sb.PadWithSilence(800), ours, length_aware=True)
    y, y_lengths = chain.forward_with_lengths(x, lengths)
    assert_close(y[1:], build("speechbrain")(x[1:], TOKENS[1:])[0], rtol=0, atol=1e-4)
    assert y_lengths.tolist() == [1, 1]


def test_audio_past_the_window_is_not_dropped_in_silence(build, caplog):
    ours = build("robust_sb")
    x = torch.ones(2, 480001)
    x[0, -1] = 0
    with working_on({"id": ["padded", "long"]}):
        ours._get_mel(x.repeat(2, 1))
    assert len(caplog.messages) == 1 and "first 480000 samples of 'long'" in caplog.text


@torch.no_grad()
def test_a_batch_gives_a_long_row_the_text_of_its_file(build, tmp_path, caplog):
    whisper = build("speechbrain", language="english")
    search = seq2seq.S2SWhisperGreedySearcher(
        whisper, min_decode_ratio=0.0, max_decode_ratio=0.01, suppress_tokens=[*range(8, 17)]
    )
    hparams = {"language": "english", "sample_rate": 16000, "normalized_transcripts": False}
    modules = {"whisper": whisper, "decoder": search}
    stock = WhisperASR(modules, hparams | modules, {"device": "cpu"})
    x, lengths = tiny.batch((640000, 8000))
    soundfile.write(path := str(tmp_path / "long.wav"), x[0].numpy(), 16000, "FLOAT")
    segments = stock.transcribe_file(path, verbose=True)
    expected = [" ".join(part.words for part in segments)]
    expected += stock.transcribe_batch(x[1:, :8000], torch.ones(1))[0]
    assert len(segments) == 2 and all(part.words for part in segments)
    assert robust_sb.convert(stock).transcribe_batch(x, lengths)[0] == expected
    assert "hears only" not in caplog.text
