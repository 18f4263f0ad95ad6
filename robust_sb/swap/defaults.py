"""Who is length-aware when nobody says. This is the one place that decides.

Each converted part keeps its choice, so that a later conversion never resets it.
"""

import sys
from collections.abc import Iterable
from typing import Any

from speechbrain import Brain

from robust_sb.compat import stored
from robust_sb.compat.torch_internals import is_intercepted
from robust_sb.swap.plan import walk

ON = "on"
OFF = "off"
ON_BY_DEFAULT = "on by default"
# Stock's arithmetic on stock's arguments. Carried lengths and those in our own arguments are used.
UNSET = "unset"

CHOICE = "_robust_sb_choice"

# A batch should give what each file gives, since these were trained elsewhere or have been already.
_PRETRAINED = {
    "speechbrain.inference.interfaces": "Pretrained",
    "speechbrain.integrations.huggingface.huggingface": "HFTransformersInterface",
    "speechbrain.lobes.models.huggingface_transformers.huggingface": "HFTransformersInterface",
    "transformers.modeling_utils": "PreTrainedModel",
}


def choices(parts: list[Any], asked: bool | None, unset: bool | None = None) -> list[str]:
    """The choice for each of a model's ``parts``, when ``length_aware`` is ``asked``.

    A caller that knows better, such as a run with earlier checkpoints, says what ``unset`` means.
    """
    if asked is not None:
        return [ON if asked else OFF] * len(parts)
    by_default: set[int] = set()
    for part in parts:
        if id(part) not in by_default and is_pretrained(part) and not refuses(part):
            by_default.update(id(inner) for _, inner in walk(part))

    def choose(part: object) -> str:
        choice = choice_of(part)
        if choice in (ON, OFF):
            return choice
        if unset is not None:
            return ON_BY_DEFAULT if unset else OFF
        return ON_BY_DEFAULT if id(part) in by_default else choice

    return list(map(choose, parts))


def for_a_new_run(brain: Brain) -> bool | None:
    """True, unless the recipe asks for stock's arithmetic somewhere. Its YAML then stands."""
    return None if refuses(brain) else True


def choice_of(part: Any) -> str:
    """What has been chosen for ``part`` so far."""
    state = getattr(part, "__dict__", {})
    if CHOICE in state:
        return state[CHOICE]
    if (length_aware := stored.pickled_length_aware(state)) is not None:
        return ON if length_aware else OFF
    return ON if state and is_intercepted(part) else UNSET


def choices_in(model: object) -> set[str]:
    return {choice_of(part) for _, part in walk(model)}


def refuses(model: object) -> bool:
    """Whether any part was given ``length_aware=False``."""
    return OFF in choices_in(model)


def is_any_on(found: Iterable[str]) -> bool:
    """Whether one of these choices is for length-awareness."""
    return not {ON, ON_BY_DEFAULT}.isdisjoint(found)


def is_pretrained(part: object) -> bool:
    """Whether it is an inference interface, a pretrained encoder or a model of transformers."""
    homes = ((sys.modules.get(home), name) for home, name in _PRETRAINED.items())
    return any(isinstance(part, vars(home).get(name, ())) for home, name in homes if home)
