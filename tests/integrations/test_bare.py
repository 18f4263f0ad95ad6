import copy
import inspect
from unittest import mock

import numpy
import pytest
import torch
from torch.testing import assert_close

import robust_sb
from robust_sb.integrations.huggingface import steps
from robust_sb.testing import assert_batch_invariant
from tests.integrations import tiny
from tests.integrations.tiny import SIZES, transformers

FAMILIES = ("Wav2Vec2", "WavLM", "Hubert")
NAN = float("nan")
ENCODERS = [(f"{family}Model", norm, {}) for family in FAMILIES for norm in ("group", "layer")]
ENCODERS += [
    ("Wav2Vec2Model", "group", {"add_adapter": True, "num_adapter_layers": 2}),
    ("HubertModel", "group", {"conv_pos_batch_norm": True}),
    ("Wav2Vec2ForCTC", "group", {}),
    ("WavLMForAudioFrameClassification", "group", {}),
]


def pair(name, norm="group", length_aware=True, **options):
    stock = tiny.model(name, norm, **options)
    return stock, robust_sb.convert(copy.deepcopy(stock), length_aware=length_aware)


@pytest.mark.parametrize(("name", "norm", "options"), ENCODERS)
def test_rows_equal_stock_alone_and_so_do_their_gradients(name, norm, options, device):
    stock, ours = (model.to(device) for model in pair(name, norm, **options))
    x, lengths = (tensor.to(device) for tensor in tiny.batch(fill=NAN))
    tiny.assert_rows_equal(ours(x, tiny.mask().to(device))[0], lambda x: stock(x)[0], x)
    assert_batch_invariant(ours, x, lengths, fill=NAN)
    assert list(ours.state_dict()) == list(stock.state_dict())


@pytest.mark.parametrize("name", ["Wav2Vec2Model", "WavLMModel", "Wav2Vec2ForCTC"])
@torch.no_grad()
def test_a_skewed_batch_runs_in_groups_and_gives_every_output(name, device):
    (stock, ours), sizes = (model.to(device) for model in pair(name)), (900, 64000, 720, 1300)
    x, mask = tiny.batch(sizes, NAN)[0].to(device), tiny.mask(sizes).to(device)
    with mock.patch.object(steps, "transformer", wraps=steps.transformer) as transformer:
        y = ours(x, mask, output_hidden_states=True)
    shapes = [call.args[2].shape[:2] for call in transformer.mock_calls]
    assert shapes == [(3, 3)]  # The long row has no padding, and runs as on stock.
    assert type(y) is type(stock(x[1:2])) and y[0].shape[:2] == (4, 199)
    tiny.assert_rows_equal(y[0], lambda x: stock(x)[0], x, sizes)
    tiny.assert_rows_equal(
        y.hidden_states[1], lambda x: stock(x, output_hidden_states=True).hidden_states[1], x, sizes
    )


def test_an_adapter_may_read_the_weights_of_the_layer_that_it_wraps():
    class Adapter(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x) / self.inner.weight.norm()

    stock = tiny.model("Wav2Vec2Model")
    attention = stock.encoder.layers[0].attention
    attention.q_proj = Adapter(attention.q_proj)
    ours, x = robust_sb.convert(copy.deepcopy(stock)), tiny.batch()[0]
    tiny.assert_rows_equal(ours(x, tiny.mask())[0], lambda x: stock(x)[0], x)


def test_stock_is_found_to_differ_at_its_group_norm():
    with pytest.raises(AssertionError, match=r"conv_layers\.0\.layer_norm \(GroupNorm\)"):
        assert_batch_invariant(tiny.model("Wav2Vec2ForCTC"), *tiny.batch(SIZES[:2]), fill=0.0)


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_give_stocks_loss_masks_and_hidden_states_in_training(family):
    results = []
    for model in pair(f"{family}ForCTC", length_aware=False):
        numpy.random.seed(0)
        x, mask = tiny.batch((9000, 5000))[0], tiny.mask((9000, 5000))
        output = model.train()(x, mask, labels=torch.tensor([[1], [2]]), output_hidden_states=True)
        output.loss.backward()
        results.append([*output.values(), [p.grad for p in model.parameters()]])
    assert len(results[1][2]) == 3
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("fallback", ["zeros", "replicate"])
@pytest.mark.parametrize("length_aware", [False, True])
def test_a_short_clip_is_extended_to_one_frame(fallback, length_aware, caplog):
    stock = tiny.model("WavLMModel")
    ours = robust_sb.convert(copy.deepcopy(stock), fallback, length_aware)
    x = tiny.batch((399, 2))[0]
    mode = {"zeros": "constant"}.get(fallback, fallback)
    expected = stock(torch.nn.functional.pad(x[:1], (0, 1), mode))[0]
    assert_close(ours(x, tiny.mask((399, 2)))[0][:1], expected)
    assert caplog.text.count("needs 400") == 1
    assert [robust_sb.min_input_length(model, x[:1]) for model in (stock, ours)] == [400, 1]


def test_a_classifier_pools_each_rows_own_frames_and_its_output_has_no_padding():
    stock, ours = pair("HubertForSequenceClassification", use_weighted_layer_sum=True)
    x, lengths = tiny.batch()
    logits = ours(robust_sb.carry(x, lengths)).logits
    assert_close(robust_sb.lengths_of(logits), torch.ones(len(x)))
    assert_close(logits[1:2].tolist(), stock(x[1:2, : SIZES[1]]).logits.tolist(), rtol=0, atol=1e-5)
    assert_batch_invariant(ours, x, lengths)


def test_ctc_padding_is_blank_and_the_loss_is_the_sum_of_the_rows():
    _, ours = pair("Wav2Vec2ForCTC", ctc_loss_reduction="sum", pad_token_id=3)
    x, labels = tiny.batch(fill=NAN)[0], torch.ones(len(SIZES), 1, dtype=torch.long)
    output = ours(x, tiny.mask(), labels=labels)
    alone = [ours(x[i : i + 1, :size], labels=labels[:1]) for i, size in enumerate(SIZES)]
    assert_close(output.loss, sum(row.loss for row in alone))
    for best, row in zip(output.logits.argmax(2), alone, strict=True):
        assert (best[row.logits.size(1) :] == 3).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_row_draws_the_masks_that_it_would_alone(family):
    stock, ours = (model.train() for model in pair(f"{family}Model", mask_time_prob=0.3))
    sizes = (12000, 4000, 3000)  # The last has 9 frames, one too few for a span.
    x = tiny.batch(sizes, NAN)[0]
    numpy.random.seed(0)
    y = ours(x, tiny.mask(sizes))[0]
    numpy.random.seed(0)
    tiny.assert_rows_equal(y, lambda x: stock.train(x.size(1) > 3000)(x)[0], x, sizes)


def test_batch_statistics_leave_out_the_padding():
    stock, ours = pair("HubertModel", conv_pos_batch_norm=True, apply_spec_augment=False)
    x = tiny.batch((2000,))[0]
    y = ours.train()(torch.nn.functional.pad(x, (0, 900)), tiny.mask((2000, 2900))[:1])[0]
    tiny.assert_rows_equal(y, lambda x: stock.train()(x)[0], x, (2000,))
    assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("norm", ["group", "layer"])
def test_checkpointing_gives_stocks_gradients_with_two_batches_in_flight(norm, reentrant):
    stock, ours = (m.train() for m in pair("Wav2Vec2Model", norm, mask_time_prob=0.0))
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls, loss = [], 0
    ours.feature_extractor.conv_layers[0].conv.register_forward_hook(lambda *_: calls.append(1))
    for sizes in (2000, 900), (500, 1500):
        x = tiny.batch(sizes, NAN)[0]
        y = ours(x, tiny.mask(sizes))[0]
        for row, size in enumerate(sizes):
            alone = stock(x[row : row + 1, :size])[0]
            alone.sin().sum().backward()
            loss = loss + y[row, : alone.size(1)].sin().sum()
    loss.backward()
    assert len(calls) == 4
    gradients = [[p.grad for p in model.parameters()] for model in (ours, stock)]
    assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_a_forward_that_was_set_on_the_extractor_does_not_bring_the_padding_back():
    stock, ours = (m.train() for m in pair("Wav2Vec2Model", mask_time_prob=0.0))
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    ours.feature_extractor.forward = ours.feature_extractor.forward
    x = tiny.batch()[0]
    tiny.assert_rows_equal(ours(x, tiny.mask())[0], lambda x: stock(x)[0], x)


def test_the_transformer_gets_the_whole_batch_once_and_nothing_is_said(caplog):
    _, ours = pair("Wav2Vec2ForCTC")
    rows = []
    ours.wav2vec2.encoder.register_forward_hook(lambda _, args, __: rows.append(len(args[0])))
    ours(tiny.batch(SIZES[:3])[0], tiny.mask(SIZES[:3]))
    assert (rows, caplog.messages) == ([3], [])
    ours(tiny.batch()[0])
    assert "no lengths" in caplog.text


def test_a_cpu_multiplies_no_padding_and_attention_weights_are_still_returned():
    stock, ours = pair("HubertModel", attn_implementation="eager")
    layer, seen = ours.encoder.layers[1], []
    for part in layer.attention.k_proj, layer.feed_forward:
        part.register_forward_hook(lambda _, args, __: seen.append(args[0].shape[:2].numel()))
    x = tiny.batch(SIZES[:3])[0]
    weights = ours(x, tiny.mask(SIZES[:3]), output_attentions=True).attentions[1]
    assert seen == [12 + 8 + 2] * 2
    alone = stock(x[1:2, : SIZES[1]], output_attentions=True).attentions[1]
    assert_close(weights[1:2, :, :8, :8], alone)


def test_empty_rows_and_a_batch_that_no_row_fills_keep_stocks_shape():
    stock, ours = pair("WavLMModel")
    x = tiny.batch((4000,) * 3)[0]
    y = ours(robust_sb.carry(x, [0.5, 0.0, 0.5]))[0]
    assert y.shape == stock(x)[0].shape and y.isfinite().all()
    assert (robust_sb.lengths_of(y) * y.size(1)).round().tolist() == [6, 0, 6]


def test_an_exported_graph_is_exact_for_other_lengths():
    stock, ours = pair("Wav2Vec2ForCTC", num_hidden_layers=1)
    sizes = (4000, 1234)
    x = tiny.batch(sizes)[0]
    graph = torch.export.export(ours, (x, tiny.mask((4000, 3000))), strict=False).module()
    tiny.assert_rows_equal(graph(x, tiny.mask(sizes)).logits, lambda x: stock(x)[0], x, sizes)


@pytest.mark.parametrize("length_aware", [False, True])
def test_compile_changes_no_result_of_training_on_short_rows(length_aware, caplog):
    torch.compiler.reset()
    model = pair("Wav2Vec2ForCTC", length_aware=length_aware)[1].train()
    arguments = tiny.batch(SIZES[1:])[0], tiny.mask(SIZES[1:])
    assert_close(torch.compile(model, backend="eager")(*arguments)[0], model(*arguments)[0])
    assert ("runs uncompiled" in caplog.text) == length_aware


def test_it_saves_as_stock_and_shows_trainer_its_arguments(tmp_path):
    stock, ours = pair("Wav2Vec2ForCTC")
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCTC.from_pretrained(tmp_path)
    assert type(loaded) is type(stock) and loaded.config.architectures == ["Wav2Vec2ForCTC"]
    assert_close(loaded.state_dict(), stock.state_dict())
    theirs, shown = (set(inspect.signature(m.forward).parameters) for m in (stock, ours))
    assert shown == theirs | {"num_frames"}


@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        (torch.ones(2, 800), tiny.mask((800, 500)).flip(1), "Pad on the right"),
        (torch.ones(2, 800), torch.ones(3, 800), "one value for each sample"),
        (torch.ones(2, 800, 2), None, "Mix the channels"),
        (torch.ones(2, 0), None, "got 0 frames"),
    ],
)
def test_bad_input_is_named(x, mask, message):
    with pytest.raises((ValueError, robust_sb.InputTooShortError), match=message):
        pair("Wav2Vec2Model")[1](x, mask)
