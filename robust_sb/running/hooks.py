"""The commands' one way into a Brain.

A hook goes by the name of the ``Brain`` method that it surrounds, and is called with that method,
the Brain and the method's arguments. Most hooks lie between the recipe's class and SpeechBrain's.
There they meet only stock's signatures, and the recipe's overrides and names stay as they are.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial, wraps
from typing import Any

from speechbrain import Brain, Stage
from torch.utils.weak import WeakIdKeyDictionary

from robust_sb.check.preflight import Split
from robust_sb.compat.upstream import check_names
from robust_sb.core.context import patched
from robust_sb.swap.given import Args, Kwargs

Method = Callable[..., Any]

_NOTES = WeakIdKeyDictionary()
_SIGNATURES = {name: inspect.signature(getattr(Brain, name)) for name in ("fit", "evaluate")}


class BrainHooks:
    """Hooks round a Brain's methods: in one subclass, in every Brain, or in one object."""

    def __init__(self, **hooks: Callable[..., Any]) -> None:
        self.hooks = hooks

    @cached_property
    def base(self) -> type[Brain]:
        return type("BrainHooks", (Brain,), {name: self._method(name) for name in self.hooks})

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

    def above(self, brain: Brain) -> dict[str, Method]:
        """Attributes for ``brain`` that put the hooks round the recipe's own overrides too."""
        return {
            name: partial(hook, partial(_call_by_class, brain, name), brain)
            for name, hook in self.hooks.items()
        }

    def _method(self, name: str) -> Method:
        def method(brain: Brain, *args: Any, **kwargs: Any) -> Any:
            check_names(Brain)
            return self.hooks[name](getattr(super(self.base, brain), name), brain, *args, **kwargs)

        return method

    def _patched(self, name: str) -> Method:
        stock = getattr(Brain, name)

        @wraps(stock)
        def method(brain: Brain, *args: Any, **kwargs: Any) -> Any:
            if isinstance(brain, self.base):
                return stock(brain, *args, **kwargs)
            return self.hooks[name](partial(stock, brain), brain, *args, **kwargs)

        return method


def _call_by_class(brain: Brain, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Look the method up at each call, since ``convert`` gives a Brain another class."""
    return getattr(type(brain), name)(brain, *args, **kwargs)


def notes_on(brain: Brain) -> dict[str, Any]:
    """A table for what we remember about ``brain``, whose attributes are the recipe's."""
    return _NOTES.setdefault(brain, {})


def arguments_of(method: str, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """By name, the arguments of a call of ``Brain``'s ``"fit"`` or ``"evaluate"``."""
    return dict(list(_SIGNATURES[method].bind(None, *args, **kwargs).arguments.items())[1:])


def splits_of(method: str, args: Args, kwargs: Kwargs) -> list[Split]:
    """The data among the arguments of such a call."""
    given, found = arguments_of(method, args, kwargs), ((s, s.name.lower()) for s in Stage)
    splits = [(s, given.get(f"{n}_set"), given.get(f"{n}_loader_kwargs")) for s, n in found]
    return [split for split in splits if split[1] is not None]
