import pytest
import torch
from speechbrain.lobes.models import dual_path
from speechbrain.lobes.models.transformer import Transformer
from speechbrain.nnet.hypermixing import HyperMixing
from torch.testing import assert_close

from robust_sb import convert
from tests.zoo import ASR, ATTENTION, Case

TABLES = {
    "batch first": (lambda size: Transformer.PositionalEncoding(8, size), 1),
    "time first": (lambda size: dual_path.PyTorchPositionalEncoding(8, 0.0, size), 0),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.filterwarnings("ignore")
def test_a_table_goes_on_as_a_longer_one_does_and_keeps_its_checkpoint(name, device, caplog):
    build, dim = TABLES[name]
    ours, x = convert(build(10)).to(device), torch.randn(2, 3000, 8).movedim(1, dim).to(device)
    assert_close(ours(x.narrow(dim, 0, 10)), build(10).to(device)(x.narrow(dim, 0, 10)))
    assert not caplog.messages
    expected = build(3000)(x.cpu())
    for y in ours(x), ours(x), torch.jit.script(convert(build(10)))(x.cpu()):
        assert_close(y.cpu(), expected, rtol=0, atol=1e-3)
    assert ["got 3000 positions and stores 10" in line for line in caplog.messages] == [True]
    assert_close(ours.state_dict(), build(10).to(device).state_dict(), rtol=0, atol=0)


def test_stored_positions_are_the_checkpoints_also_in_an_export():
    ours = convert(Transformer.PositionalEncoding(8, 10))
    ours.pe.normal_()
    time = torch.export.Dim("time", min=1, max=100)
    program = torch.export.export(ours, (torch.ones(1, 5, 8),), dynamic_shapes=({1: time},))
    x = torch.ones(1, 30, 8)
    expected = torch.cat([ours.pe, Transformer.PositionalEncoding(8, 30).pe[:, 10:]], 1)
    assert_close([ours(x), program.module()(x)], [expected] * 2)


@torch.no_grad()
def test_transformer_asr_takes_more_frames_and_tokens_than_its_table():
    def build(package, size):
        options = ASR | {"num_encoder_layers": 1, "max_length": size}
        return Case(ATTENTION + "TransformerASR.TransformerASR", options).build(package).eval()

    x, tokens = torch.randn(1, 21, 8), torch.randint(1, 5, (1, 25))
    with pytest.raises(RuntimeError, match="size of tensor"):
        build("speechbrain", 20)(x, tokens)
    assert_close(build("robust_sb", 20)(x, tokens), build("speechbrain", 25)(x, tokens))


@pytest.mark.parametrize("name", ["SepFormer", "HyperMixing"])
@torch.no_grad()
def test_convert_reaches_the_tables_inside_other_models(name):
    if name == "SepFormer":
        model, inputs = dual_path.SBTransformerBlock(1, 4, 1, 4, use_positional_encoding=True), 1
    else:
        model, inputs = HyperMixing(4, 4, max_length=2500), 3
    x = [torch.randn(1, 2501, 4)] * inputs
    with pytest.raises(RuntimeError, match="size of tensor"):
        model(*x)
    assert convert(model)(*x)[0].isfinite().all()
