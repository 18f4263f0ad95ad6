"""Carry exact frame counts through a chain of layers whose time axis is 1.

A layer takes part by duck typing. If its ``length_aware`` is true, it is called with
``num_frames``. If it changes the number of frames, ``output_frames(num_frames)`` says how.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from speechbrain.nnet import containers
from torch import Tensor

from robust_sb.core.lengths import frame_mask, is_capturing, to_lengths
from robust_sb.swap.conversion import forward_arguments

LENGTHS_ARGUMENTS = ("lengths", "wav_lens", "wav_len", "lens")


def output_frames(layer: Any, num_frames: Tensor) -> Tensor:
    """The counts that come out of ``layer``, which is not run."""
    if hasattr(layer, "output_frames"):
        return layer.output_frames(num_frames)
    for link in _links(layer) or ():
        num_frames = output_frames(link, num_frames)
    return num_frames


def follow(layer: Any, x: Tensor, num_frames: Tensor) -> tuple[Tensor, Tensor]:
    """Run ``layer`` and return its output with the new counts."""
    links = _links(layer)
    if links is not None:
        return follow_all(links, x, num_frames)
    if getattr(layer, "_time_dim", 1) != 1:
        raise ValueError(
            f"Cannot follow lengths through {type(layer).__name__}, whose time axis is not 1. "
            "Build it with skip_transpose=False, or pass it the lengths yourself."
        )
    y = layer(x, **_lengths_for(layer, x, num_frames))
    y = y[0] if isinstance(y, tuple) else y
    if not is_capturing():
        _check_followed(layer, x, y)
    return y, output_frames(layer, num_frames)


def follow_all(layers: Iterable[Any], x: Tensor, num_frames: Tensor) -> tuple[Tensor, Tensor]:
    """Run ``layers`` one after another, as ``follow`` runs one."""
    for layer in layers:
        x, num_frames = follow(layer, x, num_frames)
    return x, num_frames


def followed(layer: Any, num_frames: Tensor) -> Callable[[Tensor], Tensor] | None:
    """``layer`` as a function of ``x`` alone, for a ``Proxy``. An absent layer stays None."""
    return None if layer is None else lambda x: follow(layer, x, num_frames)[0]


def _links(layer: Any) -> list[Any] | None:
    """The layers of a plain chain, or None if ``layer`` has a ``forward`` of its own."""
    forward = getattr(type(layer), "forward", None)
    if forward is torch.nn.Sequential.forward:
        return list(layer)
    if forward is containers.Sequential.forward:
        return list(layer.values())
    if forward is containers.ModuleList.forward:
        return list(layer.layers)
    return None


def _arguments(kind: type) -> tuple[str, ...]:
    return forward_arguments(kind)


# What torch.compiler.assume_constant_result does, without the seconds that its import takes.
vars(_arguments)["_dynamo_marked_constant"] = True


def _lengths_for(layer: Any, x: Tensor, num_frames: Tensor) -> dict[str, Tensor]:
    """The keyword by which ``layer`` takes lengths, in the form that it takes them."""
    ours = getattr(layer, "_forward_arguments", None)
    arguments = ours or _arguments(type(layer))
    if getattr(layer, "length_aware", False):
        if "num_frames" in arguments or ours is None:
            return {"num_frames": num_frames}
        if "src_key_padding_mask" in arguments:
            return {"src_key_padding_mask": ~frame_mask(num_frames, x.size(1))}
    for name in LENGTHS_ARGUMENTS:
        if name in arguments:
            return {name: to_lengths(num_frames, x.size(1))}
    return {}


def _check_followed(layer: Any, x: Tensor, y: Tensor) -> None:
    expected = x.size(1)
    if hasattr(layer, "output_frames"):
        expected = layer.output_frames(torch.tensor([expected], device="cpu")).tolist()[0]
    if x.size(1) > 0 and (y.dim() < 2 or y.size(1) != expected):
        raise ValueError(
            f"Cannot follow lengths through {type(layer).__name__}: it turned {list(x.shape)} into "
            f"{list(y.shape)}, where {expected} frames were expected on axis 1. Give it a method "
            "output_frames(num_frames) that returns each row's new count, or run it outside the "
            "container."
        )
