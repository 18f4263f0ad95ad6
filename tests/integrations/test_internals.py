"""Each thing that we rely on inside transformers, pinned by what it does."""

import pytest
import torch

from robust_sb.integrations.huggingface import internals
from tests.integrations import tiny
from tests.integrations.tiny import transformers

every_family = pytest.mark.parametrize("name", ["Wav2Vec2Model", "WavLMModel", "HubertModel"])


@every_family
def test_output_lengths_are_those_of_the_output(name):
    model, sizes = tiny.model(name), [400, 719, 720, 1333]
    expected = [model(torch.ones(1, size))[0].size(1) for size in sizes]
    assert internals.output_lengths(model, torch.tensor(sizes)).tolist() == expected


@every_family
def test_spans_are_masked_by_the_method_that_we_replace(name):
    model, x = tiny.model(name).train(), tiny.batch((3000,))[0]
    with pytest.raises(ValueError, match="mask_length"):
        model(x)
    stand_in = internals.ModelProxy(model, **{internals.MASK_SPANS: lambda x, **_: x})
    output = type(model).forward(stand_in, x, output_hidden_states=True)
    assert torch.equal(output[0], model.eval()(x)[0]) and len(output.hidden_states) == 3


@every_family
def test_a_checkpointed_extractor_is_recognised_in_training(name):
    model = tiny.model(name).train()
    assert not internals.is_checkpointed(model.feature_extractor)
    model.gradient_checkpointing_enable()
    assert internals.is_checkpointed(model.feature_extractor)
    assert not internals.is_checkpointed(model.eval().feature_extractor)


def test_a_class_that_was_introduced_returns_its_hidden_states():
    model = tiny.model("Wav2Vec2Model")
    model.__class__ = type("Unseen", (type(model),), {"__module__": __name__})
    internals.introduce_class(model, transformers.PreTrainedModel)
    assert len(model(torch.ones(1, 400), output_hidden_states=True).hidden_states) == 3
