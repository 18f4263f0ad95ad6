"""Ways to use stock's classes that ours must allow too."""

import re
from pathlib import Path

import numpy
import pytest
import torch
from packaging.requirements import Requirement
from speechbrain.nnet.pooling import StatisticsPooling
from torch.testing import assert_close

import robust_sb
from robust_sb.nnet.containers import LengthsCapableSequential
from tests.zoo import CASES


@pytest.mark.parametrize("form", [torch.tensor, list, numpy.array])
@pytest.mark.parametrize("length_aware", [False, True])
def test_the_container_and_silence_take_host_lengths_in_any_form(form, length_aware, device):
    x, lengths = torch.randn(2, 10, 3), form([1.0, 0.2])
    extended = torch.cat([x[1, :2], torch.zeros(2, 3)])
    y, after = robust_sb.PadWithSilence(4).forward_with_lengths(x.to(device), lengths)
    assert_close((y[1, :4].cpu(), after.cpu()), (extended, torch.tensor([1.0, 0.4])))
    assert_close(robust_sb.PadWithSilence(4)(x.to(device), lengths), y)

    chain = LengthsCapableSequential(pool=StatisticsPooling(), length_aware=length_aware)
    expected = StatisticsPooling()(x, torch.tensor([1.0, 0.2]))
    assert_close(chain(x.to(device), lengths).cpu(), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("order", ["built", "converted before", "converted after"])
@pytest.mark.parametrize("length_aware", [False, True])
def test_lora_on_sepformer_gives_stocks_output(order, length_aware):
    adapters, case = pytest.importorskip("speechbrain.nnet.adapters"), CASES["SepformerWrapper"]

    def adapted(model):
        torch.manual_seed(1)
        model = adapters.AdaptedModel(model, adapters.LoRA, target_layers=["encoder.conv1d"])
        for weight in model.parameters():
            weight.data.normal_(std=0.3)
        return model.eval()

    def convert(model):
        return robust_sb.convert(model, length_aware=length_aware)

    if order == "built":
        ours = adapted(case.build(length_aware=length_aware))
    elif order == "converted before":
        ours = adapted(convert(case.build("speechbrain")))
    else:
        ours = convert(adapted(case.build("speechbrain")))
    x = case.input(2, 64)
    assert_close(ours(x), adapted(case.build("speechbrain"))(x))


def test_the_hyperpyyaml_that_breaks_on_a_new_ruamel_cannot_be_installed():
    text = (Path(robust_sb.__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
    allowed = Requirement(re.search(r'"(hyperpyyaml.*)"', text)[1]).specifier
    assert list(allowed.filter(["1.2.2", "1.2.3"])) == ["1.2.3"]
