"""What the call of a pretrained model with no class of ours gains besides its lengths.

A row that is too short is extended until its output is finite, a codec's mask ends its codes, and
the padding of a CTC model predicts the blank.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from robust_sb.audit.arguments import Arguments
from robust_sb.audit.rows import MAX_EXTENDED, ByRow
from robust_sb.audit.trial import must_pass
from robust_sb.compat.torch_internals import tree_leaves, tree_map
from robust_sb.core.diagnosis import is_finite
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import is_capturing
from robust_sb.ragged.given import counts_in_mask, given_in
from robust_sb.ragged.layout import Layout
from robust_sb.ragged.notices import Scope, Site, lengths_are_moot
from robust_sb.ragged.signatures import Call
from robust_sb.ragged.tensor import holds_ragged, layout_of, mark, plain
from robust_sb.swap.foreign import direct, zeroed

NEVER = -1e4  # A logit that no softmax notices and that fp16 can hold.
_MOST_FRAMES = 256  # To which features are extended. Waveforms go up to MAX_EXTENDED samples.
_NEVER_FINITE: "WeakSet[Any]" = WeakSet()  # Models whose output a longer input has failed to mend.


def call_pretrained(
    site: Site, method: str, run: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """``run(module, *args, **kwargs)``, which is the intercepted call of ``method``."""
    layouts = [own for leaf in tree_leaves((args, kwargs)) if (own := layout_of(leaf))]
    if is_capturing() or any(layout.scope.is_audited for layout in layouts):
        return run(module, *args, **kwargs)
    function, names = direct(module, method)
    if method == "decode" and not layouts:
        args, kwargs = _with_lengths_on_codes(module, site, names, (args, kwargs))
    is_carried = bool(layouts)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    is_alone = not is_carried and [x.shape[:1] for x in tensors] == [(1,)]
    try:
        with lengths_are_moot() if is_alone else nullcontext():
            output = run(module, *args, **kwargs)
    except Exception as error:
        if must_pass(error):
            raise
        output = _extended(module, site, function, names, (args, kwargs))
        if output is None:
            raise
    else:
        is_checked = not (module.training or module in _NEVER_FINITE)
        is_checked = is_checked and _short_rows(names, (args, kwargs)) is not None
        if is_checked and not is_finite(tree_map(zeroed, output)):
            mended = _extended(module, site, function, names, (args, kwargs))
            if mended is None and is_finite(plain((args, kwargs))):
                _NEVER_FINITE.add(module)
            output = output if mended is None else mended
    output = output if is_carried or not holds_ragged(output) else tree_map(zeroed, output)
    return output if is_carried else _with_blanks(module, output)


def _short_rows(names: tuple[str, ...], call: Call) -> tuple[Tensor, Frames, int] | None:
    """The audio, its frames and how far they may be extended, if any row is shorter than that."""
    x = call[0][0] if call[0] else call[1].get(next(iter(names), ""))
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.dim() in (2, 3) and len(x)):
        return None
    layout = layout_of(x)
    is_waveform = x.dim() == 2 or plain(x).size(1) <= 2 < plain(x).size(2) // 128
    frames = layout and layout.frames(plain(x))
    for given in () if frames else given_in(names, call):
        frames = next(given.readings()) if given.owner is x else frames
    frames = frames or Frames.of(plain(x), dim=x.dim() - 1 if is_waveform else 1)
    limit = MAX_EXTENDED if is_waveform else _MOST_FRAMES
    return (x, frames, limit) if min(frames.tolist()) < limit else None


def _extended(module: Any, site: Site, function: Any, names: tuple[str, ...], call: Call) -> Any:
    """The rows' results alone, each as long as it has to be. ``None`` if that does not help."""
    if (found := _short_rows(names, call)) is None:
        return None
    x, frames, limit = found
    ragged = mark(plain(x), Layout.of(plain(x), frames, Scope(site.notices)))
    args, kwargs = tree_map(lambda leaf: ragged if leaf is x else leaf, call)
    arguments, rows = Arguments(args, kwargs, layout_of(ragged)), ByRow(function, limit)
    try:
        output = rows.run(arguments)
    except Exception as error:
        if must_pass(error):
            raise
        return None
    rows.say_if_extended(site, module)
    return output if rows.extended else None


def _with_lengths_on_codes(module: Any, site: Site, names: tuple[str, ...], call: Call) -> Call:
    """Put lengths on a codec's codes. Its mask counts samples, and each code covers one hop."""
    values = dict(zip(names, call[0], strict=False)) | call[1]
    codes, mask = values.get(next(iter(names), "")), values.get("padding_mask")
    config = getattr(module, "config", None)
    hop = getattr(config, "hop_length", None) or getattr(config, "frame_size", None)
    if not (isinstance(codes, Tensor) and isinstance(mask, Tensor) and hop and codes.dim() > 2):
        return call
    counts, batch_dim = counts_in_mask(mask[:, :1] if mask.dim() == 3 else mask), codes.dim() - 3
    if not counts or codes.shape[batch_dim::2] != (len(mask), math.ceil(mask.size(-1) / hop)):
        return call
    frames = Frames(-(-torch.tensor(counts, device="cpu") // hop), codes.dim() - 1, batch_dim)
    ragged = mark(codes, Layout.of(codes, frames, Scope(site.notices)))
    return tree_map(lambda leaf: ragged if leaf is codes else leaf, call)


def _with_blanks(module: Any, output: Any) -> Any:
    """Make a CTC model's padding, where all logits are 0, predict the blank for any decoder."""
    blank = getattr(getattr(module, "config", None), "pad_token_id", None)
    logits = getattr(output, "logits", None)
    if not type(module).__name__.endswith("ForCTC") or blank is None or logits is None:
        return output
    is_token = torch.arange(logits.size(2), device=logits.device) != blank
    output.logits = logits.masked_fill((logits == 0).all(2, keepdim=True) & is_token, NEVER)
    return output
