"""Every private name of torch that we use. tests/compat/test_torch_internals.py pins each."""

import copy
import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
import torch._guards
from torch.nn import Module
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

__all__ = ["BatchNorm", "tree_flatten", "tree_map", "tree_unflatten"]

F = TypeVar("F", bound=Callable[..., Any])

# Within this, operators take a tensor of any subclass for a plain one.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass

_ATOMS = (int, float, bool, str, type(None))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_REPLICATE = "_replicate_for_data_parallel"
_DDP_WRAPPERS: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
_COMPILED = "_orig_mod"
_CHECKPOINTED = "_checkpoint_wrapped_module"
_ADAPTED = "adapted_model"  # In SpeechBrain's AdaptedModel, which holds a model with LoRA.


def tree_leaves(value: Any) -> list[Any]:
    """As torch's, which takes ten times as long on the usual arguments of a call."""
    if isinstance(value, torch.Tensor) or (kind := type(value)) in _ATOMS:
        return [value]
    if kind not in (tuple, list, dict):
        return tree_flatten(value)[0]
    leaves: list[Any] = []
    for item in value.values() if kind is dict else value:
        leaves += [item] if isinstance(item, torch.Tensor) else tree_leaves(item)
    return leaves


def hashable(spec: Any) -> Any:
    """A key for the structure that ``tree_flatten`` returns. torch 2.6 cannot hash a dict's."""
    try:
        hash(spec)
    except TypeError:
        return repr(spec)
    return spec


def is_transformed() -> bool:
    """Whether ``torch.func`` has wrapped the tensors of this call."""
    return torch._C._are_functorch_transforms_active()


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """``F.linear`` by oneDNN, on ordinary tensors. It has no backward pass."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def is_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_inside_ddp() -> bool:
    """Whether the ``forward`` of a ``DistributedDataParallel`` is running."""
    return DistributedDataParallel._get_active_ddp_module() is not None


def edits_of(x: torch.Tensor) -> int | None:
    """A number that rises when ``x`` is changed in place, unless it was made in inference mode."""
    return None if x.is_inference() else x._version


def is_a_view(x: torch.Tensor) -> bool:
    return x._is_view()


def viewed_whole(x: torch.Tensor) -> torch.Tensor:
    """The tensor of which ``x`` is a view with the same entries, else ``x``."""
    with as_plain_tensors():
        base = x._base
        is_whole = base is not None and base.dtype == x.dtype and base.shape == x.shape
        return base if is_whole and base.stride() == x.stride() else x  # type: ignore[return-value,union-attr]


def has_memory(x: torch.Tensor) -> bool:
    """A gradient that ``is_grads_batched`` has wrapped has none."""
    return torch._C._has_storage(x)


def is_dynamo_at_work() -> bool:
    """Whether the caller is Dynamo itself, which looks at real tensors to make fake ones."""
    return torch._guards.TracingContext.try_get() is not None


def is_in_backward() -> bool:
    """Whether this thread is in a backward pass, as it is when a checkpoint is recomputed."""
    return torch._C._current_graph_task_id() != -1


def is_recomputation_over(error: BaseException) -> bool:
    """Whether ``error`` is how a checkpoint stops once it has all that it needs."""
    return isinstance(error, checkpoint._StopRecomputationError)


def wrap_checkpointed_functions(wrap: Callable[[Any, Any], Any]) -> None:
    """From now on a checkpoint recomputes with ``wrap(function, all other arguments)``."""

    def wrapping(start: Callable[..., Any]) -> Callable[..., Any]:
        def begin(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            return start(wrap(function, (args, kwargs)), *args, **kwargs)

        return begin

    name = "_checkpoint_without_reentrant_generator"
    name += "_impl" * hasattr(checkpoint, f"{name}_impl")
    setattr(checkpoint, name, wrapping(getattr(checkpoint, name)))
    reentrant: Any = checkpoint.CheckpointFunction
    reentrant.apply = staticmethod(wrapping(reentrant.apply))


def never_compiled(function: F) -> F:
    """``torch.compiler.disable``, without the seconds that its import takes."""
    disabled = torch._disable_dynamo(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if torch.compiler.is_dynamo_compiling() else function)(*args, **kwargs)

    return cast(F, call)


@contextmanager
def before_each_operator(check: Callable[[str, Any], None]) -> Iterator[None]:
    """Within this, ``check`` gets each operator's name, such as ``aten::gather``, and arguments."""

    class Checking(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if torch.is_inference_mode_enabled():  # Composite operators then arrive whole.
                with self:
                    if (y := op.decompose(*args, **kwargs or {})) is not NotImplemented:
                        return y
            check(op._schema.name, args)
            return op(*args, **kwargs or {})

    with Checking():
        yield


def lazy_clone(x: torch.Tensor) -> torch.Tensor:
    """A clone that shares the memory of ``x`` until either is written, if that memory allows it."""
    if type(x) is torch.Tensor and x.layout == torch.strided:
        with suppress(RuntimeError):  # Shared memory, a mapped file or NumPy's.
            return torch._lazy_clone(x)
    return x.clone()


def hooks_without_observers(module: Module) -> dict[int, Any]:
    """By the ``id`` of each table of hooks, one with only those that are a part of the model.

    torch's compute weights, as in weight norm, and those of transformers collect its outputs.
    """

    def is_kept(hook: Any) -> bool:
        return (getattr(hook, "__module__", None) or "").startswith(("torch.nn.", "transformers."))

    tables = filter(None, map(vars(module).get, _HOOKS))
    return {id(t): OrderedDict((k, h) for k, h in t.items() if is_kept(h)) for t in tables}


def ddp_round(module: Any) -> DistributedDataParallel | None:
    """The ``DistributedDataParallel`` that wraps ``module`` or a module that holds it."""
    return next((w for w in _DDP_WRAPPERS if any(m is module for m in w.module.modules())), None)


def _note_ddp(owner: Module, name: str, child: Any) -> None:
    if isinstance(owner, DistributedDataParallel):
        _DDP_WRAPPERS.add(owner)


torch_module.register_module_module_registration_hook(_note_ddp)
if torch.distributed.is_available() and torch.distributed.is_initialized():  # Some may be built.
    _DDP_WRAPPERS.update(
        o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel)
    )


@contextmanager
def as_forward_of(wrapper: Any) -> Iterator[Callable[[Any], Any]]:
    """What runs in this counts as a DDP wrapper's forward. Pass its output to what is yielded."""
    wrapper._pre_forward(None)
    with wrapper._inside_ddp_forward():
        yield wrapper._post_forward


def constant_under_compile(function: F) -> F:
    """``torch.compiler.assume_constant_result``, without the seconds that its import takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def children(module: Any) -> dict[str, Any]:
    """A module's own table of children, which keeps repeated and empty ones."""
    return module._modules


def parts_of(module: Module) -> list[Module]:
    """The modules inside ``module``. ``modules()`` is slow, since it builds their names."""
    parts = [child for child in module._modules.values() if child is not None]
    for part in parts:
        if part._modules:
            parts += [child for child in part._modules.values() if child is not None]
    return parts


def count_training(module: Any) -> int:
    """How many of ``module`` and its parts are in training mode."""
    return sum(m.training for m in (module, *parts_of(module))) if isinstance(module, Module) else 0


def count_weights(module: Module) -> int:
    """The number of values in the parameters of ``module``, a shared one counted at each use."""
    tables = [part._parameters for part in (module, *parts_of(module))]
    return sum(w.numel() for table in tables for w in table.values() if w is not None)


def inner_padding(conv: Module) -> int:
    """What one of torch's convolutions pads by itself, on all sides together."""
    return sum(getattr(conv, "_reversed_padding_repeated_twice", ()))


def wrapped_by(module: Any) -> Module | None:
    """The module that ``module`` only distributes, compiles, checkpoints or adapts."""
    if isinstance(module, (DataParallel, DistributedDataParallel)):
        return module.module
    table = module._modules if isinstance(module, Module) else {}
    if _ADAPTED in table and type(module).__module__ == "speechbrain.nnet.adapters":
        return table[_ADAPTED]
    for name in (_COMPILED, _CHECKPOINTED):  # A scripted module's table has no `get`.
        if name in table:
            return table[name]
    return None


def is_compiled(module: Module) -> bool:
    """Whether ``module`` is what ``torch.compile`` returns."""
    return _COMPILED in module._modules


def is_watched(*modules: Module) -> bool:
    """Whether a hook, or a ``forward`` set on an instance, expects one of them to be called."""
    for m in modules:
        if m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks:
            return True
        if "forward" in vars(m):
            return True
    return any(getattr(torch_module, f"_global{name}") for name in _HOOKS)


def call_with_forward(module: Module, forward: Callable[..., Any], *args: Any) -> Any:
    """Call ``module`` and its hooks with another ``forward``, leaving the module as it is."""
    twin = copy.copy(module)
    release_calls(twin)
    vars(twin)["forward"] = forward
    for name in _HOOKS:
        hooks = vars(module)[name].items()
        vars(twin)[name] = {key: partial(_hook_of, module, hook) for key, hook in hooks}
    return twin(*args)


def _hook_of(module: Module, hook: Callable[..., Any], twin: Module, *args: Any) -> Any:
    return hook(module, *args)


def intercept_calls(
    module: Module, handler: Callable[..., Any], **methods: Callable[..., Any]
) -> None:
    """Send each call of ``module`` to ``handler(module, *args, **kwargs)``, and so for ``methods``.

    Its class, ``forward`` and hooks stay as they are, so it still scripts. Copies, pickles and
    ``DataParallel``'s replicas are intercepted in their turn.
    """
    release_calls(module)
    methods = {name: method for name, method in methods.items() if name not in vars(module)}
    vars(module).update({name: partial(method, module) for name, method in methods.items()})
    vars(module)["_call_impl"] = partial(handler, module)
    vars(module)[_REPLICATE] = partial(_intercepted_replica, module, handler, **methods)


def _intercepted_replica(module: Module, handler: Callable[..., Any], **methods: Any) -> Module:
    replica = type(module)._replicate_for_data_parallel(module)
    intercept_calls(replica, handler, **methods)
    vars(replica)["_original"] = module
    return replica


def is_intercepted(module: Module) -> bool:
    return "_call_impl" in vars(module)


def interceptor_of(module: Any) -> Any:
    """The handler that ``intercept_calls`` gave ``module``, with its arguments. Else ``None``."""
    return getattr(module, "__dict__", {}).get("_call_impl")


def release_calls(module: Module) -> None:
    """Undo ``intercept_calls``."""
    vars(module).pop("_call_impl", None)
    for name in getattr(vars(module).pop(_REPLICATE, None), "keywords", ()):
        vars(module).pop(name, None)


def call_directly(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call an intercepted module as torch would have."""
    return type(module)._call_impl(module, *args, **kwargs)


class KnowsItsOriginal:
    """In a replica that ``DataParallel`` has made, ``_original`` is the module that it copies."""

    _original: Any = None

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()  # type: ignore[misc]
        vars(replica)["_original"] = self
        return replica
