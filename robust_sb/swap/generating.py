"""``generate`` of an encoder-decoder model of transformers.

Its encoder is exact from the mask. Its decoder works with a cache, where no ragged tensor goes, and
may count the encoder's frames wrongly. So the first step is audited, and if a row's scores differ
from its own alone, the rows are generated one after another.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from robust_sb.audit.arguments import Arguments
from robust_sb.audit.questions import Audit
from robust_sb.audit.rows import ByRow
from robust_sb.audit.trial import Mode, trial
from robust_sb.audit.verdict import Failed, NoVerdict, Passed
from robust_sb.audit.watch import Watch, record_of
from robust_sb.compat.torch_internals import tree_leaves
from robust_sb.ragged.given import given_in
from robust_sb.ragged.layout import Layout
from robust_sb.ragged.notices import Scope, Site
from robust_sb.ragged.tensor import layout_of, mark, plain

_FIRST_STEP = {
    **dict.fromkeys(("max_new_tokens", "num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("output_logits", "return_dict_in_generate"), True),
}


def generate(site: Site, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The model's ``generate``, in which each row gets what it gets alone."""
    args, kwargs = plain((args, kwargs))
    run, arguments = partial(type(model).generate, model), _padded(site, model, args, kwargs)
    if arguments is None:
        return run(*args, **kwargs)
    watch = record_of(model).watches.setdefault(("generate", None), Watch())
    if watch.count_call(lengths := arguments.padded_lengths):
        watch.lengths.update(lengths := watch.lengths_to_try(lengths))
        audit = Audit(partial(_first_scores, run), model, arguments, lengths)
        watch.verdict = audit.of_ragged() if _takes_any_length(model, arguments) else Passed()
    if not isinstance(watch.verdict, Failed | NoVerdict):
        return run(*args, **kwargs)
    if kwargs.get("output_attentions") or kwargs.get("output_hidden_states"):
        message = f"generates on the padded batch, where {watch.verdict.reason}."
        site.say_inexact(model, "generate", f"{message} Ask for no inner states.")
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
        layout = Layout.of(audio, frames, Scope(site.notices))
        if layout.is_padded:
            ragged = mark(audio, layout)
            kwargs = {key: ragged if value is audio else value for key, value in kwargs.items()}
            return Arguments((ragged, *args[1:]) if args else (), kwargs, layout)
    return None


def _takes_any_length(model: Any, arguments: Arguments) -> bool:
    """Whether the encoder accepts shorter input. Whisper's needs its whole padded window."""
    ragged = next(leaf for leaf in arguments.leaves if layout_of(leaf))
    shorter = plain(ragged)[:1].narrow(arguments.layout.times[0].dim, 0, arguments.size * 3 // 4)
    with suppress(Exception), trial(model.get_encoder(), ((shorter,), {}), Mode.EVAL) as twin:
        twin.call()
        return True
    return False


def _first_scores(run: Any, /, *args: Any, **kwargs: Any) -> Tensor:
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
