"""Keep layouts through activation checkpointing.

A checkpoint saves its inputs for the backward pass. Where hooks pack saved tensors, as a second
checkpoint or ``save_on_cpu`` does, torch gives them back plain, and the recomputation would read
the padding. It also needs our context variables as they were in the forward pass.
"""

from collections.abc import Callable
from contextvars import Context, copy_context
from functools import cache, partial
from typing import Any

from torch import Tensor

from robust_sb.compat.torch_internals import tree_leaves, tree_map, wrap_checkpointed_functions
from robust_sb.ragged.notices import are_lengths_moot
from robust_sb.ragged.tensor import Ragged, mark


@cache
def keep_layouts_in_checkpoints() -> None:
    """Patch activation checkpoints, so that ragged inputs are ragged again when recomputed."""
    wrap_checkpointed_functions(_remembering)


def _remembering(function: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    marks = [(x.row_layout, x.shares) if isinstance(x, Ragged) else (None,) for x in tensors]
    if not (any(m[0] for m in marks) or are_lengths_moot()):
        return function
    return partial(_again, function, marks, copy_context())


def _again(function: Any, marks: Any, context: Context, /, *args: Any, **kwargs: Any) -> Any:
    rest = iter(marks)
    args, kwargs = tree_map(
        lambda leaf: mark(leaf, *next(rest)) if isinstance(leaf, Tensor) else leaf, (args, kwargs)
    )
    return context.copy().run(function, *args, **kwargs)
