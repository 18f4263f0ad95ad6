import ast
import copy
import inspect
import pickle
from pathlib import Path

import pytest
import speechbrain as sb
import torch
from hyperpyyaml import load_hyperpyyaml
from torch.testing import assert_close

import robust_sb
from robust_sb import convert, plan_conversion
from robust_sb.compat import upstream
from robust_sb.swap.conversion import REGISTRY
from tests.zoo import CASES


def test_every_robust_class_is_at_its_stock_path_with_the_package_swapped():
    for stock, robust in REGISTRY.items():
        if stock.__module__.startswith("speechbrain."):  # Those of transformers have no such path.
            assert robust.__module__ == stock.__module__.replace("speechbrain", "robust_sb")
        assert robust.__name__.startswith(stock.__name__)  # 1.0.0 has a ...GreedySearch.
        upstream.check_class(stock, robust)


def test_convert_knows_every_speechbrain_layer_that_pads_by_reflection():
    root = Path(sb.__file__).parent
    known = {f"{stock.__module__}.{stock.__name__}" for stock in REGISTRY}
    found = set()
    for path in root.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(text)) if "eflect" in text else ():
            if isinstance(node, ast.ClassDef) and any(
                getattr(part, "value", None) == "reflect"
                or "ReflectionPad" in getattr(part, "attr", "")
                for part in ast.walk(node)
            ):
                found.add(f"{module}.{node.name}")
    assert "speechbrain.nnet.CNN.Conv1d" in found
    assert found - known == set()


def test_convert_keeps_parameters_hooks_and_keys_and_leaves_other_instances_stock():
    case = CASES["HifiganGenerator"]
    model, calls = case.build("speechbrain"), []
    model.conv_pre.register_forward_hook(lambda *_: calls.append(1))
    parameters = dict(model.named_parameters())
    assert convert(model) is model
    assert all(p is parameters[name] for name, p in model.named_parameters())
    model(case.input(1, 1))
    assert calls == [1]
    with pytest.raises(RuntimeError, match="Padding size"):
        case.build("speechbrain")(case.input(1, 1))


def test_convert_works_from_yaml_on_a_dict_of_modules():
    hparams = load_hyperpyyaml("""
conv: !new:speechbrain.nnet.CNN.Conv1d {out_channels: 2, kernel_size: 31, in_channels: 2}
modules: !apply:robust_sb.convert
    model: {conv: !ref <conv>}
    fallback: replicate
""")
    assert hparams["modules"]["conv"] is hparams["conv"]
    assert hparams["conv"].fallback == "replicate"
    assert hparams["conv"](torch.ones(1, 1, 2)).shape == (1, 1, 2)


def test_converting_again_changes_the_settings_throughout():
    model = convert(CASES["TransformerASR"].build(length_aware=True), "replicate")
    conv = model.encoder.layers[1].convolution_branch.csgu.conv
    assert (conv.fallback, conv.length_aware) == ("replicate", True)


class Mine(sb.nnet.CNN.Conv1d):
    pass


def test_unknown_subclasses_and_reflecting_layers_are_reported_and_left_alone(caplog):
    model = torch.nn.ModuleDict(
        {
            "known": sb.nnet.CNN.Conv1d(2, 3, in_channels=2),
            "mine": Mine(2, 3, in_channels=2),
            "torch": torch.nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"),
            "pad": torch.nn.ReflectionPad1d(2),
            "harmless": torch.nn.Linear(2, 2),
        }
    )
    report = plan_conversion(model)
    assert report.changed == {"known": "Conv1d"}
    assert report.unrecognised == {"mine": "Mine", "torch": "Conv1d", "pad": "ReflectionPad1d"}
    assert type(model["known"]) is sb.nnet.CNN.Conv1d
    convert(model)
    assert (type(model["known"]), type(model["mine"])) == (robust_sb.Conv1d, Mine)
    assert "Not recognised: mine (Mine)" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"fallback": "mirror"}, ValueError),
        ({"length_aware": "no"}, ValueError),
        ({"model": Mine}, TypeError),
    ],
)
def test_bad_arguments_are_refused_before_anything_changes(arguments, error):
    conv = sb.nnet.CNN.Conv1d(2, 3, in_channels=2)
    with pytest.raises(error, match=r"must be|needs a built module"):
        convert(**{"model": conv, **arguments})
    assert type(conv) is sb.nnet.CNN.Conv1d


def test_signature_is_stocks_plus_the_two_options():
    theirs = list(inspect.signature(sb.nnet.CNN.Conv1d).parameters)
    assert list(inspect.signature(robust_sb.Conv1d).parameters) == [
        *theirs,
        "fallback",
        "length_aware",
    ]


def test_pretrainer_loads_stock_weights_into_a_robust_model(tmp_path):
    theirs, _ = CASES["TransformerASR"].pair()
    ours = CASES["TransformerASR"].build()
    torch.save(theirs.state_dict(), tmp_path / "model.ckpt")
    pretrainer = sb.utils.parameter_transfer.Pretrainer(tmp_path / "copy", {"model": ours})
    pretrainer.collect_files(str(tmp_path))
    pretrainer.load_collected()
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_the_error_survives_pickling_as_between_worker_processes():
    error = pickle.loads(pickle.dumps(robust_sb.InputTooShortError(0, 1, "conv")))
    assert (error.length, error.needed, str(copy.copy(error))[:8]) == (0, 1, "conv got")


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("forward", lambda self, x, scale=1: x, r"Pooling1d.forward now takes scale"),
        ("__init__", lambda self, *args: torch.nn.Module.__init__(self), "no longer has pool_"),
    ],
)
def test_an_upstream_change_fails_with_the_supported_versions(
    monkeypatch, method, replacement, message
):
    monkeypatch.setattr(sb.nnet.pooling.Pooling1d, "forward", lambda self, x: x)
    monkeypatch.setattr(sb.nnet.pooling.Pooling1d, method, replacement)
    upstream.check_class.cache_clear()
    with pytest.raises(RuntimeError, match=message + r".*supports SpeechBrain 1\.0\.0 to"):
        convert(sb.nnet.pooling.Pooling1d("max", 2))
