"""What the calls of a pretrained model with no class of ours gain besides their lengths.

A codec's mask ends its codes, the padding of a CTC model predicts the blank, and ``generate`` is
audited.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import pad_sequence

from robust_sb.audit.arguments import Arguments
from robust_sb.audit.foreign import zero_padded
from robust_sb.audit.questions import Audit
from robust_sb.audit.rows import ByRow
from robust_sb.audit.trial import Mode, trial
from robust_sb.audit.verdict import AuditState, Failed, NoVerdict, Passed, record_of
from robust_sb.compat.torch_internals import tree_leaves, tree_map
from robust_sb.core.ctc import NEVER
from robust_sb.core.frames import Frames
from robust_sb.core.lengths import counts_in_mask, is_capturing
from robust_sb.ragged.notices import Site, suppress_length_warnings
from robust_sb.ragged.relative import with_frames
from robust_sb.ragged.tensor import holds_ragged, layout_of, plain
from robust_sb.swap.given import Call, Function, given_in, parameters_of

_FIRST_STEP = {
    **dict.fromkeys(("max_new_tokens", "num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("output_logits", "return_dict_in_generate"), True),
}


def call_pretrained(
    site: Site, method: str, run: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any
) -> Any:
    """``run(module, *args, **kwargs)``, which is the intercepted call of ``method``."""
    if is_capturing() or any(map(layout_of, tree_leaves((args, kwargs)))):
        return run(module, *args, **kwargs)
    if method == "decode":
        names = parameters_of(module, method)
        args, kwargs = _with_lengths_on_codes(module, site, names, (args, kwargs))
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    is_alone = [x.shape[:1] for x in tensors] == [(1,)]
    with suppress_length_warnings() if is_alone else nullcontext():
        output = run(module, *args, **kwargs)
    return _with_blanks(module, tree_map(zero_padded, output) if holds_ragged(output) else output)


def _with_lengths_on_codes(module: Module, site: Site, names: tuple[str, ...], call: Call) -> Call:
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
    ragged = with_frames(codes, frames, site.notices)
    return tree_map(lambda leaf: ragged if leaf is codes else leaf, call)


def _with_blanks(module: Module, output: Any) -> Any:
    """Make a CTC model's padding, where all logits are 0, predict the blank for any decoder."""
    blank = getattr(getattr(module, "config", None), "pad_token_id", None)
    logits = getattr(output, "logits", None)
    if not type(module).__name__.endswith("ForCTC") or blank is None or logits is None:
        return output
    is_token = torch.arange(logits.size(2), device=logits.device) != blank
    output.logits = logits.masked_fill((logits == 0).all(2, keepdim=True) & is_token, NEVER)
    return output


def generate(site: Site, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The model's ``generate``, in which each row gets what it gets alone.

    Its decoder works with a cache, where no ragged tensor goes, and may count the encoder's frames
    wrongly. So the first step is audited, and if that fails the rows are generated one by one.
    """
    args, kwargs = plain((args, kwargs))
    run, arguments = partial(type(model).generate, model), _padded(site, model, args, kwargs)
    if arguments is None:
        return run(*args, **kwargs)
    state = record_of(model).audits.setdefault(("generate", None), AuditState())
    if state.count_call(lengths := arguments.padded_lengths):
        state.lengths.update(lengths := state.lengths_to_try(lengths))
        audit = Audit(partial(_first_scores, run), model, arguments, lengths)
        state.verdict = audit.of_ragged() if _takes_any_length(model, arguments) else Passed()
    if not isinstance(state.verdict, Failed | NoVerdict):
        return run(*args, **kwargs)
    if kwargs.get("output_attentions") or kwargs.get("output_hidden_states"):
        message = f"generates on the padded batch, where {state.verdict.reason}."
        site.warn_inexact(model, "generate", f"{message} Ask for no inner states.")
        return run(*args, **kwargs)
    rows = ByRow(run).each(arguments)
    return _joined(rows, kwargs.get("generation_config") or model.generation_config, kwargs)


def _padded(site: Site, model: Any, args: Any, kwargs: Any) -> Arguments | None:
    """The arguments, if they are audio with padding and its mask."""
    name = model.main_input_name
    audio = args[0] if args else kwargs.get(name, kwargs.get("inputs"))
    masks = {
        key: value for key, value in kwargs.items() if key in ("attention_mask", "padding_mask")
    }
    for given in given_in((name,), ((audio,), masks)):
        frames = next(given.readings()).map(lambda counts: counts.clamp(min=1))  # Each has a text.
        if not frames.are_all(audio.size(frames.dim)):
            ragged = with_frames(audio, frames, site.notices)
            kwargs = {key: ragged if value is audio else value for key, value in kwargs.items()}
            return Arguments((ragged, *args[1:]) if args else (), kwargs, layout_of(ragged))
    return None


def _takes_any_length(model: Any, arguments: Arguments) -> bool:
    """Whether the encoder accepts shorter input. Whisper's needs its whole padded window."""
    ragged = next(leaf for leaf in arguments.leaves if layout_of(leaf))
    shorter = plain(ragged)[:1].narrow(arguments.layout.times[0].dim, 0, arguments.size * 3 // 4)
    with suppress(Exception), trial(model.get_encoder(), ((shorter,), {}), Mode.EVAL) as clone:
        clone.call()
        return True
    return False


def _first_scores(run: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    return run(*plain(args), **plain(kwargs) | _FIRST_STEP).logits[0]


def _joined(rows: list[Any], config: Any, options: dict[str, Any]) -> Any:
    """As in a batch, a row's end is followed by the padding token, or else the token that ends it.

    Its scores are 0 from then on. Caches and beam indices are left out.
    """
    pad, end = (options.get(key, getattr(config, key)) for key in ("pad_token_id", "eos_token_id"))
    pad = next(token for token in (pad, *tree_leaves(end), 0) if token is not None)
    tokens = [own for row in rows for own in getattr(row, "sequences", row)]
    fields: dict[str, Any] = {"sequences": pad_sequence(tokens, True, int(pad))}
    if isinstance(rows[0], Tensor):
        return fields["sequences"]
    if "sequences_scores" in rows[0]:
        fields["sequences_scores"] = torch.cat([row.sequences_scores for row in rows])
    for name in {"scores", "logits"} & rows[0].keys():
        steps = pad_sequence([torch.stack(row[name]) for row in rows])
        fields[name] = steps.flatten(1, 2).unbind()
    return type(rows[0])(**fields)
