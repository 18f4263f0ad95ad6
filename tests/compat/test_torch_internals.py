"""Each of torch's private names still does what we use it for."""

import copy
import inspect
import pickle
import re
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.modules import module as torch_module
from torch.testing import assert_close
from torch.utils import checkpoint

from robust_sb.compat import torch_internals as internals

X = torch.ones(1, 2)
KINDS = ["forward_pre", "forward", "full_backward_pre", "full_backward"]


def test_every_name_has_a_test_here():
    defined = [
        name
        for name, value in vars(internals).items()
        if callable(value) and inspect.getmodule(value) is internals and name[0] != "_"
    ]
    tested = re.findall(r"internals\.(\w+)", Path(__file__).read_text(encoding="utf-8"))
    assert {*defined, *internals.__all__} - set(tested) == set()


def test_the_base_of_the_batch_norms_covers_them_and_no_other_norm():
    for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm):
        assert issubclass(kind, internals.BatchNorm)
    for kind in (nn.InstanceNorm1d, nn.GroupNorm, nn.LayerNorm):
        assert not issubclass(kind, internals.BatchNorm)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednns_product_is_linear_with_the_weight_by_rows_or_by_columns():
    x, weight, bias = torch.randn(5, 3), torch.randn(4, 3), torch.randn(4)
    assert_close(internals.onednn_linear(x, weight, bias), x @ weight.T + bias)
    assert_close(internals.onednn_linear(x, weight.T.contiguous().T, None), x @ weight.T)


def test_a_tree_is_flattened_in_order_and_rebuilt_with_its_types():
    leaves, spec = internals.tree_flatten((1, {"b": [2, None], "a": 3}))
    assert leaves == [1, 2, None, 3]
    assert internals.tree_map(str, {"a": [1]}) == {"a": ["1"]}
    assert internals.tree_unflatten(list("wxyz"), spec) == ("w", {"b": ["x", "y"], "a": "z"})


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_function_transforms_are_seen(transform):
    seen = [internals.is_transformed()]
    transform(lambda x: seen.append(internals.is_transformed()) or x.sum())(X)
    assert seen == [False, True]


def test_forward_mode_is_seen():
    with forward_ad.dual_level():
        assert internals.is_forward_mode()
    assert not internals.is_forward_mode()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_ddp_is_seen_from_inside_its_forward_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layer, seen, names = nn.Linear(2, 2), [], []
    layer.register_forward_hook(lambda *_: seen.append(internals.is_inside_ddp()))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapper = nn.parallel.DistributedDataParallel(layer)
        wrapper(X), layer(X)
        assert internals.ddp_round(layer) is wrapper and internals.ddp_round(nn.ReLU()) is None
        with internals.as_forward_of(wrapper) as finish:
            y = layer(X)
        assert_close(finish(y), y)
        with internals.before_each_operator(lambda name, _: names.append(name)):
            dist.all_reduce(X + 1)
        assert "c10d::allreduce_" in names
    finally:
        dist.destroy_process_group()
    assert seen == [True, False, True]
    assert internals.wrapped_by(wrapper) is layer


def test_a_subclass_is_not_asked_while_tensors_are_plain():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError

    with internals.as_plain_tensors():
        assert type(X.as_subclass(Refusing) + 1) is torch.Tensor


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoints_recomputation_is_wrapped_and_seen(use_reentrant, monkeypatch):
    for name in [name for name in vars(checkpoint) if "without_reentrant" in name]:
        monkeypatch.setattr(checkpoint, name, getattr(checkpoint, name))
    monkeypatch.setattr(checkpoint.CheckpointFunction, "apply", checkpoint.CheckpointFunction.apply)
    seen = []

    def wrap(function, arguments):
        assert [leaf for leaf in internals.tree_leaves(arguments) if leaf is x]

        def wrapped(x):
            seen.append(internals.is_in_backward())
            try:
                return function(x)
            except Exception as error:
                seen.append(internals.is_recomputation_over(error))
                raise

        return wrapped

    x = X.clone().requires_grad_()
    internals.wrap_checkpointed_functions(wrap)
    checkpoint.checkpoint(torch.sin, x, use_reentrant=use_reentrant).sum().backward()
    assert seen == [not use_reentrant, True]


def test_dynamo_is_seen_at_work():
    seen = []
    torch.compile(
        torch.sin, backend=lambda graph, _: seen.append(internals.is_dynamo_at_work()) or graph
    )(X)
    assert seen == [True] and not internals.is_dynamo_at_work()


def test_dynamo_does_not_trace_what_is_never_compiled():
    inner = internals.never_compiled(lambda x: x + torch.compiler.is_dynamo_compiling())
    assert_close(torch.compile(lambda x: inner(x) * 2, backend="eager")(X), 2 * X)


def test_a_copy_has_no_observers_and_keeps_its_spectral_norm():
    layer, seen = nn.Linear(2, 2), []
    nn.utils.spectral_norm(layer).weight = None
    layer.register_forward_hook(lambda *_: seen.append(1))
    assert_close(copy.deepcopy(layer, internals.hooks_without_observers(layer))(X), layer(X))
    assert seen == [1]


def test_a_lazy_clone_shares_memory_only_until_it_is_written():
    for x in torch.ones(3), torch.ones(3).share_memory_():
        twin = internals.lazy_clone(x)
        assert torch._C._is_cow_tensor(twin) != x.is_shared()
        assert twin.add_(1).tolist() == [2] * 3 and x.tolist() == [1] * 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_composite_operator_is_seen_by_its_parts(mode):
    names = []
    with mode(), internals.before_each_operator(lambda name, _: names.append(name)):
        X.take_along_dim(torch.zeros(1, 1).long(), 1)
    assert "aten::gather" in names


def test_the_modules_in_training_mode_are_counted():
    assert internals.count_training(nn.Sequential(nn.ReLU(), nn.Sequential(nn.ReLU()).eval())) == 2


def test_a_constant_function_runs_once_while_a_whole_graph_is_traced():
    calls = []

    @internals.constant_under_compile
    def scale():
        calls.append(Path.cwd())  # No graph could hold this.
        return 3

    compiled = torch.compile(lambda x: x * scale(), backend="eager", fullgraph=True)
    assert_close([compiled(X), compiled(X)], [3 * X] * 2)
    assert len(calls) == 1


def test_the_table_of_children_keeps_repeats_and_gaps_and_is_the_modules_own():
    layer = nn.ReLU()
    chain = nn.Sequential(layer, None, layer)
    assert list(internals.children(chain).values()) == [layer, None, layer]
    internals.children(chain)["1"] = layer
    assert chain[1] is layer


@pytest.mark.parametrize("padding", [0, 2, "same", "valid"])
def test_inner_padding_is_what_a_convolution_adds(padding):
    conv = nn.Conv1d(1, 1, 3, dilation=2, padding=padding)
    assert internals.inner_padding(conv) == conv(torch.ones(1, 1, 5)).size(2) - 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_wrappers_give_up_their_module():
    layer = nn.Linear(2, 2)
    wrappers = [torch.compile(layer, backend="eager"), checkpoint_wrapper(layer)]
    wrappers.append(nn.DataParallel(layer))
    assert [internals.wrapped_by(wrapper) for wrapper in wrappers] == [layer] * 3
    assert [internals.is_compiled(wrapper) for wrapper in wrappers] == [True, False, False]
    for other in (nn.Sequential(layer), torch.jit.script(layer), len):
        assert internals.wrapped_by(other) is None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_global", [False, True])
def test_every_kind_of_hook_is_seen(kind, is_global):
    layer = nn.Linear(2, 2)
    owner, prefix = (torch_module, "register_module") if is_global else (layer, "register")
    with getattr(owner, f"{prefix}_{kind}_hook")(lambda *_: None):
        assert internals.is_watched(nn.ReLU(), layer)
    assert not internals.is_watched(layer)


def test_a_forward_set_on_an_instance_is_seen():
    layer = nn.ReLU()
    layer.forward = torch.tanh
    assert internals.is_watched(layer)


@pytest.mark.parametrize("kind", KINDS)
def test_another_forward_runs_under_the_modules_hooks_and_leaves_it_alone(kind):
    layer, seen, x = nn.Identity(), [], X.clone().requires_grad_()
    getattr(layer, f"register_{kind}_hook")(lambda module, *_: seen.append(module))
    internals.intercept_calls(layer, doubled)
    y = internals.call_with_forward(layer, torch.neg, x)
    y.sum().backward()
    assert seen == [layer]
    assert_close((y, layer(X)), (-X, 2 * X))


def doubled(module, *args, **kwargs):
    return 2 * internals.call_directly(module, *args, **kwargs)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_calls_are_intercepted_with_their_hooks_until_they_are_released():
    layer = nn.Identity()
    internals.intercept_calls(layer, doubled)
    assert_close(torch.jit.script(layer)(X), X)
    layer.register_forward_hook(lambda module, args, y: y + 1)
    assert internals.is_intercepted(layer) and internals.interceptor_of(layer).func is doubled
    assert_close(layer(input=X), 4 * X)
    internals.release_calls(layer)
    assert not internals.is_intercepted(layer)
    assert_close(layer(X), 2 * X)


def replica(module):
    """As ``DataParallel`` makes it. A module without tensors needs no GPU for that."""
    with mock.patch.object(nn.parallel.comm, "broadcast_coalesced", return_value=[[]]):
        return nn.parallel.replicate(module, [0])[0]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, replica, pickle.dumps])
def test_a_duplicate_is_intercepted_and_runs_itself(duplicate):
    layer = nn.Threshold(9, 1)
    internals.intercept_calls(layer, doubled)
    twin = duplicate(layer)
    twin = pickle.loads(twin) if isinstance(twin, bytes) else twin
    twin.value = 5
    assert_close((layer(X), twin(X)), (2 * X, 10 * X))


def test_a_replica_knows_its_original():
    layer = type("Knowing", (internals.KnowsItsOriginal, nn.Module), {})()
    twin = replica(layer)
    assert twin._original is layer and layer._original is None
    assert list(twin.children()) == []


def test_the_parts_and_weights_of_a_module_are_those_that_torch_lists():
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Sequential(nn.LayerNorm(3), nn.ReLU()))
    assert {model, *internals.parts_of(model)} == set(model.modules())
    assert internals.count_weights(model) == sum(p.numel() for p in model.parameters())


def test_an_edit_in_place_is_counted_except_in_inference_mode():
    x = torch.ones(2)
    before = internals.edits_of(x)
    x[:1].mul_(2)
    assert internals.edits_of(x) > before
    with torch.inference_mode():
        assert internals.edits_of(torch.ones(2)) is None


def test_views_are_told_from_their_base():
    x = torch.ones(3, 3)
    assert internals.is_a_view(x.T) and not internals.is_a_view(x + 1)
    assert internals.viewed_whole(x.view_as(x)) is x
    assert all(internals.viewed_whole(part) is part for part in (x, x.T, x[1:]))


def test_a_batched_gradient_has_no_memory():
    x, seen = torch.ones(2, requires_grad=True), []
    (y := 2 * x).register_hook(lambda gradient: seen.append(internals.has_memory(gradient)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert internals.has_memory(x) and seen == [False]


def test_a_structure_with_keywords_is_a_key():
    def key(**kwargs):
        return internals.hashable(internals.tree_flatten(((1,), kwargs))[1])

    assert len({key(a=1), key(a=2), key(b=1)}) == 2


def test_the_leaves_are_torchs():
    pair = torch.nn.utils.rnn.PackedSequence(X, torch.ones(1).long())
    for value in (
        X,
        None,
        (X, [1, {"a": (X, "b")}, []], pair, OrderedDict(c=2.0), X.shape, object()),
    ):
        found, wanted = internals.tree_leaves(value), torch.utils._pytree.tree_leaves(value)
        assert list(map(id, found)) == list(map(id, wanted))
