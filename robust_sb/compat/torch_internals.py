"""Every private name of torch that we use. tests/compat/test_torch_internals.py pins each."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["BatchNorm", "tree_flatten", "tree_unflatten"]

F = TypeVar("F", bound=Callable[..., Any])

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_COMPILED = "_orig_mod"
_CHECKPOINTED = "_checkpoint_wrapped_module"
_ADAPTED = "adapted_model"  # In SpeechBrain's AdaptedModel, which holds a model with LoRA.


def is_transformed() -> bool:
    """Whether ``torch.func`` has wrapped the tensors of this call."""
    return torch._C._are_functorch_transforms_active()


def is_forward_mode() -> bool:
    """Whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0


def is_inside_ddp() -> bool:
    """Whether the ``forward`` of a ``DistributedDataParallel`` is running."""
    return DistributedDataParallel._get_active_ddp_module() is not None


def edits_of(x: torch.Tensor) -> int | None:
    """A number that rises when ``x`` is changed in place, unless it was made in inference mode."""
    return None if x.is_inference() else x._version


def own_history(alias: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """``x``, unless an ``autograd.Function`` such as DDP's has recorded a history on its alias."""
    with torch._C.DisableTorchFunctionSubclass():
        return alias.view_as(alias) if alias.requires_grad else x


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
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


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


def intercept_calls(module: Module, handler: Callable[..., Any]) -> None:
    """Send each call of ``module`` to ``handler(module, *args, **kwargs)``.

    Its class, ``forward`` and hooks stay as they are, so it still scripts. Copies, pickles and
    ``DataParallel``'s replicas are intercepted in their turn.
    """
    vars(module)["_call_impl"] = partial(handler, module)
    vars(module)["_replicate_for_data_parallel"] = partial(_intercepted_replica, module, handler)


def _intercepted_replica(module: Module, handler: Callable[..., Any]) -> Module:
    replica = type(module)._replicate_for_data_parallel(module)
    intercept_calls(replica, handler)
    return replica


def is_intercepted(module: Module) -> bool:
    """Whether ``intercept_calls`` is in force."""
    return "_call_impl" in vars(module)


def release_calls(module: Module) -> None:
    """Undo ``intercept_calls``."""
    vars(module).pop("_call_impl", None)
    vars(module).pop("_replicate_for_data_parallel", None)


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
