"""Who is length-aware when nobody says."""

import copy
import pickle

import pytest
import torch
from speechbrain.inference.encoders import WaveformEncoder
from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN
from speechbrain.nnet import CNN, containers
from torch.testing import assert_close

import robust_sb
from robust_sb import carry, convert
from robust_sb.inference import encoders
from robust_sb.ragged.tensor import plain
from robust_sb.swap.policy import Policy, PolicyError
from robust_sb.testing import assert_batch_invariant
from tests.zoo import CASES, INVARIANT

LENGTHS = torch.tensor([1.0, 0.5])


def conv(package=robust_sb, **options):
    torch.manual_seed(0)
    return package.Conv1d(4, 5, in_channels=4, **options)


def is_exact(y, module, x):
    return torch.allclose(plain(y)[1:, :5], module(x[1:, :5]), atol=1e-5)


@pytest.mark.parametrize("length_aware", [None, True, False])
def test_lengths_that_come_by_our_own_ways_are_used_unless_it_is_false(length_aware, caplog):
    layer, x = conv(length_aware=length_aware), torch.randn(2, 10, 4)
    outputs = [
        layer(x, LENGTHS),
        layer(x, lengths=LENGTHS),
        layer(x, num_frames=torch.tensor([10, 5])),
        layer(carry(x, LENGTHS)),
        robust_sb.forward_with_lengths(layer, x, LENGTHS)[0],
        torch.jit.script(layer)(x, LENGTHS),
    ]
    assert [is_exact(y, layer, x) for y in outputs] == [length_aware is not False] * 6
    assert_close(layer(x), conv(CNN)(x))
    assert ("no lengths" in caplog.text) == (length_aware is True)


@pytest.mark.parametrize("name", INVARIANT)
@torch.no_grad()
def test_an_unset_model_is_exact_on_carried_lengths(name):
    case = CASES[name]
    unset, aware = case.pair()[1], case.pair(length_aware=True)[1]
    x, lengths = case.batch()

    def run(model):
        return case.run(model, carry(x, lengths, case.time_dim), lengths)

    assert_close(plain(run(unset)), plain(run(aware)), equal_nan=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_lengths_that_stocks_code_offers_to_every_layer_change_nothing(compiled):
    x, stock = torch.randn(2, 10, 4), ECAPA_TDNN(4, channels=[8] * 5, attention_channels=4).eval()
    ours = convert(copy.deepcopy(stock))
    block = torch.compile(ours.blocks[0], backend="eager") if compiled else ours.blocks[0]
    ours.blocks[0] = block
    assert_close(ours(x, LENGTHS), stock(x, LENGTHS))
    chains = [containers.LengthsCapableSequential(conv(package)) for package in (robust_sb, CNN)]
    assert_close(*(chain(x, LENGTHS) for chain in chains))


class Own(torch.nn.Module):
    def forward(self, x, lengths=None):
        return x - x.sum(1, keepdim=True) / x.size(1)


def test_a_users_unset_module_keeps_its_own_arithmetic_and_is_audited_on_carried_lengths():
    module, x = convert(Own()), torch.randn(2, 10, 4)
    assert_close(module(x, LENGTHS), Own()(x))
    assert is_exact(module(carry(x, LENGTHS)), Own(), x)


@pytest.mark.parametrize(
    "again", [convert, lambda model: convert(pickle.loads(pickle.dumps(model)))]
)
def test_convert_never_resets_what_was_set(again):
    layers = [conv(length_aware=True), conv(length_aware=False, fallback="replicate"), conv()]
    model = again([*layers, convert(Own(), length_aware=True, strict=True)])
    settings = [(layer.length_aware, layer.fallback) for layer in model[:3]]
    assert settings == [(True, "zeros"), (False, "replicate"), (False, "zeros")]
    x = torch.randn(2, 10, 4)
    assert [is_exact(m(x, LENGTHS), m, x) for m in model] == [True, False, True, True]
    with pytest.raises(robust_sb.InexactError, match="no lengths"):
        model[3](x)


def interface(kind, *layers, **options):
    first = CNN.Conv1d(4, 5, input_shape=[2, 10])
    encoder = containers.LengthsCapableSequential(first, *layers)
    return kind({"encoder": encoder}, {"sample_rate": 100}, {"device": "cpu"}, **options)


def test_an_interface_is_length_aware_unless_it_or_a_layer_is_told_otherwise():
    x = torch.randn(2, 10)

    def is_invariant(model):
        together = model.encode_batch(x, LENGTHS)
        return torch.allclose(together[1:, :5], model.encode_batch(x[1:, :5], [1.0]), atol=1e-5)

    ours = encoders.WaveformEncoder
    assert is_invariant(interface(ours, Own()))
    assert is_invariant(convert(interface(WaveformEncoder, Own())))
    assert not is_invariant(interface(ours, length_aware=False))
    assert not is_invariant(convert(interface(ours, length_aware=False)))
    assert not is_invariant(interface(ours, conv(length_aware=False)))
    model = interface(ours)
    assert_batch_invariant(convert(model.mods.encoder), x, LENGTHS)


def test_a_model_takes_the_policy_that_a_checkpoint_records(tmp_path):
    with pytest.raises(PolicyError, match=r"holds no \.ckpt file"):
        robust_sb.convert_as_trained(conv(CNN), tmp_path)
    (tmp_path / "model.ckpt").touch()
    assert not robust_sb.convert_as_trained(interface(WaveformEncoder), tmp_path).length_aware

    Policy("replicate", True, 0.08).record(tmp_path)
    model, x = (
        robust_sb.convert_as_trained(interface(WaveformEncoder), tmp_path),
        torch.randn(2, 10),
    )
    assert (model.length_aware, model.fallback) == (True, "replicate")
    expected = model.encode_batch(torch.nn.functional.pad(x[1:, :5], (0, 3)), [1.0])
    assert_close(model.encode_batch(x, LENGTHS)[1:, :8], expected)
    with pytest.raises(PolicyError, match="PadWithSilence"):
        robust_sb.convert_as_trained(conv(CNN), tmp_path)
