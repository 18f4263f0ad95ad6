"""Any audio model of transformers is exact from its mask. The oracle is stock on each row alone."""

import copy
from itertools import chain
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import robust_sb
from robust_sb.audit.comparison import pairs
from tests.integrations import families, tiny
from tests.integrations.tiny import transformers

pytestmark = pytest.mark.filterwarnings("ignore")
PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def gaps(together, alone, row):
    found = [pair.gap for pair in pairs(together, alone, row, 3)]
    assert found
    return found


@torch.no_grad()
def largest_gap(name):
    """None if the model cannot be built tiny, or stock takes no padded batch."""
    try:
        stock = families.build(name)
        methods = families.methods_of(type(stock))
        examples = {method: families.example(stock, getattr(stock, method)) for method in methods}
    except ValueError:
        return None
    ours, found = robust_sb.convert(copy.deepcopy(stock)), []
    for method, (call, x, mask, dim, sizes) in examples.items():
        y = call(ours if method == "forward" else ours.encode, x, mask)
        for row, size in enumerate(sizes):
            clip = x[row : row + 1].narrow(dim, 0, size), mask[row : row + 1, :size]
            found += gaps(y, call(getattr(stock, method), *clip), row)
    return max(found)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_every_family_that_can_be_built_tiny_is_exact_or_named_in_the_docs(part):
    found = {name: largest_gap(name) for name in families.names()[part::4]}
    inexact = [name for name, gap in found.items() if gap is not None and gap > 1e-3]
    assert [name for name in inexact if f"`{name}`" not in PAGE.read_text(encoding="utf-8")] == []
    assert sum(gap is not None for gap in found.values()) > len(found) / 3


@pytest.mark.parametrize("name", ["Data2VecAudioModel", "Wav2Vec2ConformerModel"])
def test_an_encoder_with_no_class_of_ours_is_exact(name):
    assert largest_gap(name) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["EncodecModel", "MimiModel"])
@torch.no_grad()
def test_a_codec_that_looks_ahead_decodes_each_row_as_alone(name):
    stock = families.build(name)
    for module in stock.modules():
        if "Conv1d" in type(module).__name__ and hasattr(module, "causal"):
            module.causal = False
    _, x, mask, _, sizes = families.example(stock, stock.encode)
    if name == "MimiModel":  # Latents far outside the codebook would leave the codes to rounding.
        latents = []
        with stock.downsample.register_forward_hook(lambda *call: latents.append(call[-1])):
            stock.encode(x, mask)
        stock.downsample.conv.weight.div_(latents[0].std())
    ours = robust_sb.convert(copy.deepcopy(stock))

    def round_trip(model, x, mask):
        codes = model.encode(x, mask)
        scales = [codes.audio_scales] if "audio_scales" in codes else []
        return codes.audio_codes, model.decode(codes.audio_codes, *scales, padding_mask=mask)[0]

    (codes, y), leaky = round_trip(ours, x, mask), round_trip(stock, x, mask)[1]
    assert type(y) is type(codes) is torch.Tensor and len(codes.unique()) > 1
    for row, size in sorted(enumerate(sizes), key=lambda pair: -pair[1]):
        same = [row] * len(x)  # A single row has other kernels, which may turn a near tie.
        alone = round_trip(stock, x[same, :, :size], mask[same, :size])[1][:1]
        assert_close(y[row : row + 1, :, :size], alone, rtol=0, atol=1e-4 * alone.abs().max())
    if name == "MimiModel":  # With some releases' weights, the tiny Encodec hides stock's leak.
        assert (leaky[row, :, :size] - alone).abs().max() > 1e-3 * alone.abs().max()


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}])
@torch.no_grad()
def test_generate_gives_each_row_its_own_scores(options):
    stock = families.build("Speech2TextForConditionalGeneration")
    ours = robust_sb.convert(copy.deepcopy(stock))
    _, x, mask, _, sizes = families.example(stock, stock.forward)

    def scores(model, x, mask):
        settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        logits = model.generate(x, attention_mask=mask, **settings, **options).logits
        return torch.stack(logits, 1).unflatten(0, (len(x), -1))

    rows = [(x[i : i + 1, :n], mask[i : i + 1, :n]) for i, n in enumerate(sizes)]
    alone = torch.cat([scores(stock, *row) for row in rows])
    assert_close(scores(ours, x, mask), alone, rtol=1e-4, atol=1e-4)
    assert not scores(stock, x, mask).allclose(alone, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_the_padding_of_any_ctc_model_predicts_the_blank():
    model = robust_sb.convert(tiny.model("UniSpeechSatForCTC", pad_token_id=3))
    sizes = 4000, 1000
    logits = model(tiny.batch(sizes)[0], attention_mask=tiny.mask(sizes)).logits
    assert logits[1, 2:].argmax(-1).unique().tolist() == [3]


@torch.no_grad()
def test_a_mask_that_is_padded_on_the_left_is_not_taken_for_lengths():
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=5, use_cache=False)
    stock, x = tiny.redrawn(transformers.GPT2Model(config)), torch.randn(3, 4, 8)
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1], [0, 1, 1, 1]])
    ours = robust_sb.convert(copy.deepcopy(stock))
    assert_close(*(model(inputs_embeds=x, attention_mask=mask)[0] for model in (ours, stock)))


@pytest.mark.parametrize("size", [3000, 200])
@torch.no_grad()
def test_a_short_row_is_finite_and_what_it_is_alone(size):
    layers = {"tdnn_dim": (6, 6), "tdnn_kernel": (5, 5), "tdnn_dilation": (1, 1)}
    stock = tiny.model("WavLMForXVector", xvector_output_dim=4, **layers)
    ours, sizes = robust_sb.convert(copy.deepcopy(stock)), (8000, size)
    x, mask = tiny.batch(sizes)[0], tiny.mask(sizes)
    assert not stock(x[1:, :3000]).embeddings.isfinite().all()
    expected = torch.cat([stock(x[:1]).embeddings, ours(x[1:, :size]).embeddings])
    assert expected.isfinite().all()
    if size == 3000:  # One frame is pooled, whose deviation is NaN in stock and 0 here.
        with stock.feature_extractor.register_forward_pre_hook(lambda _, a: a[0].nan_to_num()):
            assert_close(expected[1:], stock(x[1:, :size]).embeddings, rtol=1e-4, atol=1e-4)
    assert_close(ours(x, attention_mask=mask).embeddings, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_so_is_one_that_a_feature_extractor_refuses(tmp_path):
    wrappers = pytest.importorskip("speechbrain.integrations.huggingface.w2v_bert")
    families.build("Wav2Vec2BertModel").save_pretrained(tmp_path)
    transformers.SeamlessM4TFeatureExtractor().save_pretrained(tmp_path)
    stock = wrappers.W2VBert(str(tmp_path), str(tmp_path)).eval()
    ours, (x, lengths) = robust_sb.convert(copy.deepcopy(stock)), tiny.batch((4000, 200))
    with pytest.raises(ValueError, match="negative dimensions"):
        stock(x[1:, :200])
    alone, together = ours(x[1:, :200]), ours(x, lengths)
    assert alone.isfinite().all() and alone.size(1) > 0
    assert_close(together[1:, : alone.size(1)], alone, rtol=1e-4, atol=1e-4)
    assert_close(together[:1], stock(x[:1]), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not hasattr(transformers, "MoonshineModel"), reason="It is a later family.")
@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "num_return_sequences": 2}])
@torch.no_grad()
def test_a_decoder_that_miscounts_the_frames_generates_row_by_row(options, caplog):
    stock, sizes = families.build("MoonshineForConditionalGeneration"), (8000, 3000, 5000)
    x, mask = tiny.batch(sizes)[0], tiny.mask(sizes)
    options = options | {"max_new_tokens": 6}
    ends = stock.generate(x[1:2, :3000], max_new_tokens=2)[0, -1].item()
    stock.generation_config.update(eos_token_id=ends, pad_token_id=7)
    alone = [stock.generate(x[i : i + 1, :n], **options) for i, n in enumerate(sizes)]
    expected = torch.nn.utils.rnn.pad_sequence([*chain(*alone)], True, 7)
    ours = robust_sb.convert(copy.deepcopy(stock))
    assert ours.generate(x, attention_mask=mask, **options).equal(expected)
    assert not [record for record in caplog.records if record.name.startswith("robust_sb")]
    options |= {"return_dict_in_generate": True, "output_scores": True}
    scores = stock.generate(x[2:, :5000], **options).scores[0]
    assert_close(ours.generate(x, attention_mask=mask, **options).scores[0][-len(scores) :], scores)
