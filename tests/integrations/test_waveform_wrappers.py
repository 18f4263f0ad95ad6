from functools import partial
from types import SimpleNamespace

import pytest
import speechbrain as sb
import torch
from speechbrain.inference.ASR import EncoderASR
from speechbrain.lobes.models.VanillaNN import VanillaNN
from torch.testing import assert_close

import robust_sb
from robust_sb.nnet.containers import LengthsCapableSequential
from robust_sb.ragged.relative import carry_both
from robust_sb.testing import assert_batch_invariant
from tests.integrations import tiny
from tests.integrations.tiny import SIZES

NAN = float("nan")
FRAMES = [12, 8, 2, 1, 1, 1]
CASES = {
    "group norm": ("Wav2Vec2", "group", {}),
    "layer norm": ("Wav2Vec2", "layer", {"output_norm": True}),
    "all layers": ("Wav2Vec2", "group", {"output_norm": True, "output_all_hiddens": True}),
    "frozen": ("WavLM", "wavlm", {"freeze": True, "output_norm": True}),
    "frozen extractor": ("HuBERT", "hubert", {"freeze_feature_extractor": True}),
    # In SpeechBrain 1.0.0, stock itself fails with the norm.
    "weighted": ("WeightedSSLModel", "wavlm", {"layernorm": not tiny.FIRST_RELEASE}),
    "another family": ("Wav2Vec2", "other", {"output_norm": True, "output_all_hiddens": True}),
}
every_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture
def build(sources):
    def build(package, case="group norm", **options):
        name, source, settings = CASES[case]
        return tiny.wrapper(package, name, sources[source], **settings | options)

    return build


@every_case
def test_without_length_awareness_it_gives_stocks_keys_and_outputs(build, case):
    stock, ours = build("speechbrain", case), build("robust_sb", case, length_aware=False)
    assert isinstance(ours, type(stock)) and list(ours.state_dict()) == list(stock.state_dict())
    x, lengths = tiny.batch()
    assert_close(ours(x, lengths.tolist()), stock(x, lengths), rtol=0, atol=0)


@every_case
def test_rows_equal_stock_alone_and_so_do_their_gradients(build, case, device):
    stock = build("speechbrain", case).to(device)
    ours = build("robust_sb", case).to(device)
    x, lengths = (tensor.to(device) for tensor in tiny.batch(fill=NAN))
    tiny.assert_rows_equal(ours(x, lengths), stock, x)
    assert_batch_invariant(ours, x, lengths, fill=NAN)
    assert ours(x, lengths).requires_grad == stock(x[:1]).requires_grad


@every_case
@torch.no_grad()
def test_a_skewed_batch_gives_the_same(build, case):
    stock, sizes = build("speechbrain", case), (900, 64000, 720, 1300)
    x, lengths = tiny.batch(sizes, NAN)
    y = build("robust_sb", case)(x, lengths)
    assert type(y) is torch.Tensor and y.shape == stock(x).shape
    tiny.assert_rows_equal(y, stock, x, sizes)


@pytest.mark.parametrize("case", ["group norm", "layer norm"])
def test_seconds_of_audio_differ_in_stocks_batch_and_not_in_ours(build, case):
    model, batch = build("speechbrain", case), tiny.batch((107040, 71520))
    with pytest.raises(AssertionError, match="Row 1"):
        assert_batch_invariant(model, *batch, fill=0.0, gradients=False)
    assert_batch_invariant(robust_sb.convert(model, length_aware=True), *batch, gradients=False)


@pytest.mark.parametrize("case", ["group norm", "frozen", "weighted"])
def test_399_samples_give_one_frame_and_the_minimum_is_one(build, case):
    model, x = build("speechbrain", case), tiny.batch((399,))[0]
    assert robust_sb.min_input_length(model, x) == 400
    assert robust_sb.convert(model)(x).shape == (1, 1, 8)
    assert robust_sb.min_input_length(model, x) == 1


@pytest.mark.parametrize("length_aware", [False, True])
@pytest.mark.parametrize(("name", "source"), [("Wav2Vec2", "group"), ("WavLM", "wavlm")])
def test_nine_frames_train_with_masking(sources, name, source, length_aware, caplog):
    options = {"apply_spec_augment": True, "length_aware": length_aware}
    model = tiny.wrapper("robust_sb", name, sources[source], **options).train()
    model(*tiny.batch((3000, 1))).sin().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert caplog.text.count("without time masks") == 1


@pytest.mark.parametrize("case", ["layer norm", "all layers", "weighted"])
def test_a_recipes_call_gives_an_output_that_carries_its_frames(build, case, caplog):
    stock, ours = build("speechbrain", case), build("robust_sb", case, length_aware=True)
    x, lengths = tiny.batch(fill=NAN)
    wavs, wav_lens = carry_both(x, lengths)
    outputs = [ours(wavs, wav_lens), ours(wavs)]
    if case != "weighted":
        outputs.append(ours.extract_features(wavs, wav_lens))
    for y in outputs:
        tiny.assert_rows_equal(y, stock, x)
        y = y.mean(0) if case == "all layers" else y
        assert (robust_sb.lengths_of(y) * 12).round().tolist() == FRAMES
    assert (wav_lens * y.size(1)).tolist() == FRAMES
    assert [line for line in caplog.messages if "needs 400" not in line] == []


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("converted", ["before", "after"])
def test_behind_ddp_and_lora_it_is_exact_and_the_transformer_is_batched(
    build, distribute, lora, converted
):
    stock, inner = (build("speechbrain", "layer norm") for _ in range(2))
    model = inner
    if lora:
        stock, model = tiny.with_lora(stock), tiny.with_lora(inner)
    inner.model.gradient_checkpointing_enable({"use_reentrant": False})
    convert = partial(robust_sb.convert, length_aware=True)
    wrap = partial(distribute, find_unused_parameters=True)
    model = wrap(convert(model)) if converted == "before" else convert(wrap(model))
    rows, sizes = [], SIZES[:3]
    inner.model.encoder.register_forward_hook(lambda _, args, __: rows.append(len(args[0])))
    x, lengths = tiny.batch(sizes, NAN)
    y = model.train()(*carry_both(x, lengths))
    assert rows == [3] and (robust_sb.lengths_of(y) * 12).round().tolist() == FRAMES[:3]
    sum(row[:count].sin().sum() for row, count in zip(y, FRAMES, strict=False)).backward()
    for row, size in enumerate(sizes):
        stock(x[row : row + 1, :size]).sin().sum().backward()
    gradients = [[p.grad for p in m.parameters() if p.grad is not None] for m in (model, stock)]
    assert len(gradients[0]) > 10
    assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_another_family_stays_batched_and_gets_the_mask_that_stock_passes(build, caplog):
    stock, model, masks = (
        build("speechbrain", "another family"),
        build("speechbrain", "another family"),
        [],
    )
    model.model.register_forward_pre_hook(lambda _, a, named: masks.append(named), with_kwargs=True)
    x, lengths = tiny.batch(SIZES[:3])
    tiny.assert_rows_equal(
        robust_sb.convert(model, length_aware=True)(x, lengths), stock, x, SIZES[:3]
    )
    assert [named["attention_mask"].sum(1).tolist() for named in masks] == [list(SIZES[:3])]
    assert not caplog.messages


def test_a_converted_encoder_asr_transcribes_each_row_as_stock_does_alone(build):
    encoder = sb.nnet.containers.LengthsCapableSequential(
        wav2vec2=build("speechbrain", output_norm=True),
        enc=VanillaNN([None, None, 8], dnn_blocks=1, dnn_neurons=8),
        ctc_lin=sb.nnet.linear.Linear(20, input_size=8, bias=False),
    )
    hparams = {
        "tokenizer": SimpleNamespace(decode_ids=str),
        "decoding_function": partial(sb.decoders.ctc_greedy_decode, blank_id=0),
    }
    asr, sizes = EncoderASR({"encoder": encoder}, hparams), (9000, 6100, 2777, 1030, 400)
    x, lengths = tiny.batch(sizes)
    alone = [
        asr.transcribe_batch(x[i : i + 1, :n], torch.ones(1))[0][0] for i, n in enumerate(sizes)
    ]
    assert asr.transcribe_batch(x, lengths)[0] != alone
    assert robust_sb.convert(asr, length_aware=True).transcribe_batch(x, lengths)[0] == alone


@pytest.mark.parametrize("case", ["layer norm", "weighted"])
@pytest.mark.parametrize("length_aware", [False, True])
def test_silence_before_it_counts_as_speech(build, case, length_aware):
    stock, (x, lengths) = build("speechbrain", case), tiny.batch()
    layers = robust_sb.PadWithSilence(1040), build("speechbrain", case)
    chain = LengthsCapableSequential(*layers, length_aware=length_aware)
    y, y_lengths = chain.forward_with_lengths(x, lengths)
    assert (y_lengths * 12).round().tolist() == [12, 8, 3, 3, 3, 3]
    sizes = [max(size, 1040) for size in SIZES]
    if length_aware:
        tiny.assert_rows_equal(y, stock, x, sizes)
    else:
        assert_close(y, stock(x, torch.tensor(sizes) / sizes[0]))


@pytest.mark.parametrize("how", ["autocast", "cast"])
def test_half_precision_keeps_stocks_type(build, how):
    x, lengths = tiny.batch()
    outputs = []
    for model in (
        build("speechbrain", "all layers"),
        build("robust_sb", "all layers", length_aware=True),
    ):
        dtype = torch.bfloat16 if how == "cast" else torch.float32
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            outputs.append(model.to(dtype)(x.to(dtype), lengths))
    assert outputs[0].dtype == outputs[1].dtype and outputs[1].isfinite().all()
