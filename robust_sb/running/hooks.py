"""Put our behaviour between a recipe's Brain and SpeechBrain's.

There it meets only stock's signatures, and the recipe's overrides, return values and names stay as
they are. Hooks go by the name of the ``Brain`` method that each surrounds. A hook
is called with the method beneath it, the Brain and the method's arguments.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from speechbrain import Brain, Stage
from torch.utils.weak import WeakIdKeyDictionary

from robust_sb.check.preflight import Split
from robust_sb.compat.upstream import check_names
from robust_sb.core.context import patched

Hook = Callable[..., Any]

_NOTES = WeakIdKeyDictionary()
_SIGNATURES = {name: inspect.signature(getattr(Brain, name)) for name in ("fit", "evaluate")}


class BrainHooks:
    """Hooks round ``Brain``'s methods: in one subclass for good, or in every Brain for a while."""

    def __init__(self, **hooks: Hook) -> None:
        self.hooks = hooks
        self.base: Any = type("BrainHooks", (Brain,), {name: self._method(name) for name in hooks})

    def install_in(self, kind: type) -> None:
        """Give ``kind`` the hooks for good, as its last base before ``Brain``."""
        bases = [base for base in kind.__bases__ if base not in (self.base, Brain)]
        kind.__bases__ = (*bases, self.base)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Within this, ``Brain``'s own methods have the hooks. The Brains keep their classes."""
        check_names(Brain)
        with ExitStack() as patches:
            for name in self.hooks:
                patches.enter_context(patched(Brain, **{name: self._patched(name)}))
            yield

    def _method(self, name: str) -> Callable[..., Any]:
        def method(brain: Brain, *args: Any, **kwargs: Any) -> Any:
            check_names(Brain)
            return self.hooks[name](getattr(super(self.base, brain), name), brain, *args, **kwargs)

        return method

    def _patched(self, name: str) -> Callable[..., Any]:
        stock = getattr(Brain, name)

        @wraps(stock)
        def method(brain: Brain, *args: Any, **kwargs: Any) -> Any:
            if isinstance(brain, self.base):
                return stock(brain, *args, **kwargs)
            return self.hooks[name](partial(stock, brain), brain, *args, **kwargs)

        return method


def notes_on(brain: Brain) -> dict[str, Any]:
    """A table for what we remember about ``brain``, whose attributes are the recipe's."""
    return _NOTES.setdefault(brain, {})


def arguments_of(method: str, args: Any, kwargs: Any) -> dict[str, Any]:
    """By name, the arguments of a call of ``Brain``'s ``"fit"`` or ``"evaluate"``."""
    return dict(list(_SIGNATURES[method].bind(None, *args, **kwargs).arguments.items())[1:])


def splits_of(method: str, args: Any, kwargs: Any) -> list[Split]:
    """The data among the arguments of such a call."""
    given, found = arguments_of(method, args, kwargs), ((s, s.name.lower()) for s in Stage)
    splits = [(s, given.get(f"{n}_set"), given.get(f"{n}_loader_kwargs")) for s, n in found]
    return [split for split in splits if split[1] is not None]
