"""A model exported from a long batch runs any shape."""

import contextlib

import onnxruntime
import pytest
import torch
from speechbrain.nnet.attention import RelPosEncXL
from torch.export import Dim
from torch.fx.experimental import _config as shape_config
from torch.testing import assert_close

from robust_sb import convert
from tests.zoo import CASES

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPES = [(batch, size) for batch in (1, 12) for size in (1, 13, 15, 16, 200)]


class Encoder(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.encoder = CASES["BranchformerEncoder"].pair(**options)[1]
        self.positions = convert(RelPosEncXL(8))

    def forward(self, x, mask):
        return self.encoder(x, src_key_padding_mask=mask, pos_embs=self.positions(x))[0]


def masked_batch(batch, size):
    counts = torch.linspace(size, 1, batch).round()
    return torch.randn(batch, size, 8), torch.arange(size) >= counts.unsqueeze(1)


def through_onnx(model, example, path, dynamo):
    names = [f"input{i}" for i in range(len(example))]
    axes = {
        n: dict(enumerate(["batch", "time"][: x.dim()]))
        for n, x in zip(names, example, strict=True)
    }
    dynamic = {"dynamic_shapes": dynamic_shapes(example)} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(model, example, path, input_names=names, dynamo=dynamo, **dynamic)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda *inputs: torch.from_numpy(
        session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})[0]
    )


def dynamic_shapes(example):
    axes = {0: Dim("batch", min=1, max=64), 1: Dim("time", min=1, max=2000)}
    return tuple({0: axes[0]} if x.dim() == 1 else axes for x in example)


def exported(model, example, how, folder):
    if how == "export":
        return torch.export.export(
            model, example, dynamic_shapes=dynamic_shapes(example), strict=False
        ).module()
    if how == "trace":
        return torch.jit.trace(model, example)
    return through_onnx(model, example, str(folder / "model.onnx"), dynamo=how == "onnx")


@pytest.mark.parametrize(
    ("how", "length_aware"),
    [
        ("export", False),
        ("export", True),
        ("onnx", True),
        ("onnx by tracing", False),
        ("onnx by tracing", True),
    ],
)
@pytest.mark.slow
def test_exported_branchformer_agrees_with_eager_from_one_frame_up(how, length_aware, tmp_path):
    if how == "onnx" and not hasattr(shape_config, "backed_size_oblivious"):
        pytest.skip("This torch's dynamo exporter is a preview. Its default is to trace.")
    model = Encoder(length_aware=length_aware).eval()
    run = exported(model, masked_batch(3, 50), how, tmp_path)
    for shape in SHAPES:
        batch = masked_batch(*shape)
        assert_close(run(*batch), model(*batch), rtol=0, atol=1e-4)


def test_stocks_export_fails_under_16_frames(tmp_path):
    model = Encoder().eval()
    model.encoder = CASES["BranchformerEncoder"].pair()[0]
    run = exported(model, masked_batch(3, 50), "onnx by tracing", tmp_path)
    assert run(*masked_batch(1, 16)).shape == (1, 16, 8)
    batch = masked_batch(1, 15)
    with pytest.raises(Exception, match=r"Pad|not close"):  # An older runtime reads past the end.
        assert_close(run(*batch), Encoder().eval()(*batch), rtol=0, atol=1e-4)


class WithLengths(torch.nn.Module):
    def __init__(self, case, length_aware):
        super().__init__()
        self.model, self.run = (
            case.pair(length_aware=length_aware, fallback="replicate")[1],
            case.run,
        )

    def forward(self, x, lengths):
        return self.run(self.model, x, lengths) + 0 * lengths.sum()  # Keeps it among the inputs.


STRIDED = ["ConvolutionFrontEnd", "Pooling1d", "ContextNet"]


@pytest.mark.parametrize(("how", "length_aware"), [("export", False), ("onnx by tracing", True)])
@pytest.mark.parametrize("name", [*STRIDED, "ECAPA_TDNN", "Xvector", "conformer-RelPosMHAXL"])
@pytest.mark.slow
def test_other_exported_models_agree_with_eager_from_one_frame_up(
    name, how, length_aware, tmp_path
):
    case = CASES[name]
    model = WithLengths(case, length_aware).eval()
    settings = contextlib.nullcontext()
    if how == "export" and name in STRIDED:  # Else torch takes each strided size for 2 or more.
        if not hasattr(shape_config, "backed_size_oblivious"):
            pytest.skip("This torch cannot export a strided axis that may be 1.")
        settings = shape_config.patch(backed_size_oblivious=True)
    with settings:
        run = exported(model, (case.input(3, 50), torch.tensor([1, 0.8, 0.5])), how, tmp_path)
    for batch, size in [(1, 1), (2, 2), (1, 3), (3, 4), (2, 77)]:
        inputs = case.input(batch, size), torch.linspace(1, 0.4, batch)
        assert_close(run(*inputs), model(*inputs), rtol=0, atol=1e-4)
