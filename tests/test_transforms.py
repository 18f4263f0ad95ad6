"""Batch independence survives what users do to a model."""

import copy
import pickle
import shutil

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from robust_sb import ConvolutionalSpatialGatingUnit
from robust_sb.nnet.CNN import Conv1d, Conv2d
from robust_sb.nnet.normalization import BatchNorm1d
from robust_sb.testing import assert_batch_invariant
from tests.zoo import CASES

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
MODELS = [
    "Fbank",
    "ConvolutionFrontEnd",
    "branchformer-RelPosMHAXL",
    "conformer-chunks-regularMHA",
    "TransformerEncoder",
    "ECAPA_TDNN",
    "Xvector",
    "CRDNN",
]


def small_batch(case, size=None):
    size = size or case.sizes[0]
    return case.input(3, size), torch.tensor([size, size // 2 + 1, 2]) / size


def gradients(model, *outputs):
    loss = sum((y * torch.linspace(-1, 2, y.numel()).view(y.shape)).sum() for y in outputs)
    return (
        torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
        if loss.requires_grad
        else ()
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent_of_the_batch_and_of_its_original(name, duplicate):
    case = CASES[name]
    original = case.pair(length_aware=True)[1]
    x, lengths = small_batch(case)
    expected, model = case.run(original, x, lengths), duplicate(original)
    for parameter in original.parameters():
        parameter.data.zero_()
    assert_close(case.run(model, x, lengths), expected)
    assert_batch_invariant(model, x, lengths, run=case.run, gradients=False)


@pytest.mark.parametrize("name", MODELS[1:])
@pytest.mark.parametrize("where", ["whole", "layers"])
def test_checkpointing_recomputes_each_batch_with_its_own_lengths(name, where):
    case = CASES[name]
    model = case.pair(length_aware=True)[1]
    x, lengths = small_batch(case)
    batches = (x, lengths), (x, lengths.flip(0))  # Both run before either is recomputed.
    expected = gradients(model, *(case.run(model, *batch) for batch in batches))
    if where == "whole":
        outputs = [checkpoint(case.run, model, *batch, use_reentrant=False) for batch in batches]
    else:
        kinds = Conv1d, Conv2d, ConvolutionalSpatialGatingUnit, BatchNorm1d, torch.nn.Linear
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, kinds))
        outputs = [case.run(model, *batch) for batch in batches]
    assert_close(gradients(model, *outputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_compiled_model_is_one_graph_that_serves_any_lengths(name):
    case = CASES[name]
    model = case.pair(length_aware=True)[1]
    x, lengths = small_batch(case, 11 if name == "CRDNN" else None)
    case.run(model, x, lengths)  # Stock's ContextWindow makes its kernel on the first call.
    torch.compiler.reset()
    whole = hasattr(torch.compiler, "is_exporting")  # torch 2.6 breaks the graph at a shortcut.
    compiled = torch.compile(
        lambda *batch: case.run(model, *batch), backend="eager", fullgraph=whole
    )
    for batch in (x, lengths), (x, lengths.flip(0)):
        found, expected = compiled(*batch), case.run(model, *batch)
        assert_close(found, expected, rtol=0, atol=1e-4)
        assert_close(gradients(model, found), gradients(model, expected), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_branchformer_that_inductor_compiles_gives_eagers_outputs_and_gradients():
    case = CASES["BranchformerEncoder"]
    model = case.pair(length_aware=True)[1]
    model.layers = model.layers[:1]
    x, lengths = small_batch(case)
    torch.compiler.reset()
    compiled = torch.compile(lambda *batch: case.run(model, *batch))
    for batch in (x, lengths), (x, lengths.flip(0)):
        found, expected = compiled(*batch), case.run(model, *batch)
        assert "CompiledFunction" in found.grad_fn.name()
        assert_close(found, expected, rtol=0, atol=1e-4)
        assert_close(gradients(model, found), gradients(model, expected), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["CRDNN", "DepthwiseSeparableConv1d", "Pooling1d", "Deltas"])
def test_what_scripts_in_stock_scripts_here_and_takes_one_frame(name):
    case = CASES[name]
    theirs, ours = case.pair()
    scripted = torch.jit.script(ours)
    for size, reference in (1, ours), (20, torch.jit.script(theirs)):
        x = case.input(2, size)
        assert_close(scripted(x), reference(x))
