import pydoc

import pytest
import torch

import robust_sb
from robust_sb.swap.registry import PRETRAINED
from tests.integrations import tiny

pytestmark = pytest.mark.filterwarnings("ignore:Module .* was deprecated")


@pytest.mark.parametrize("path", [tiny.PATH, tiny.OLD_PATH])
@pytest.mark.parametrize(("name", "module"), PRETRAINED.items())
def test_a_yaml_may_swap_the_package_in_any_of_stocks_paths(path, name, module):
    stock, ours = (
        pydoc.locate(f"{p}.{path}.{module}.{name}") for p in ("speechbrain", "robust_sb")
    )
    assert issubclass(ours, stock) and ours is not stock
    assert pydoc.locate(f"robust_sb.{path}.{name}") is ours


def test_a_model_that_was_built_by_the_old_path_is_converted(sources):
    stock = pydoc.locate(f"speechbrain.{tiny.OLD_PATH}.wav2vec2.Wav2Vec2")
    model = stock(sources["group"], sources["group"], output_norm=True).eval()
    x, lengths = tiny.batch((2000, 900))
    alone = model(x[1:, :900])
    y = robust_sb.convert(model, length_aware=True)(x, lengths)
    torch.testing.assert_close(y[1:, :2], alone, rtol=0, atol=1e-4)


def test_a_class_that_we_lack_is_named():
    with pytest.raises(AttributeError, match="no attribute 'LLaMA'"):
        pydoc.locate("robust_sb.integrations.huggingface").LLaMA  # noqa: B018
