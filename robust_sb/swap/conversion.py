"""The one table from stock class to robust class, and ``convert``, which applies it.

A robust class enters the table through ``@drop_in``. Importing ``robust_sb`` imports them all.
"""

import inspect
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

import torch

from robust_sb.compat.upstream import check_class

logger = logging.getLogger(__name__)

FALLBACKS = ("zeros", "replicate")
DEFAULTS: dict[str, Any] = {"fallback": "zeros", "length_aware": False}
REGISTRY: dict[type, type] = {}
REFLECTION_PADS = (torch.nn.ReflectionPad1d, torch.nn.ReflectionPad2d, torch.nn.ReflectionPad3d)

T = TypeVar("T")


@cache
def forward_arguments(kind: type) -> tuple[str, ...]:
    """The names of the arguments of a class's ``forward``, if it has one."""
    return tuple(inspect.signature(getattr(kind, "forward", lambda: None)).parameters)


class Robust:
    """Base of every robust class: ``class Conv1d(Robust, stock.Conv1d)``.

    It builds the stock object, then converts that object and all that it holds. ``convert`` skips
    constructors, so any further state needs a class-level default or belongs in ``_configure``.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in DEFAULTS if name in kwargs}
        check_options(options)
        self._build(*args, **kwargs)
        apply_options(self, options)

    def _build(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def _configure(self, fallback: str, length_aware: bool) -> None:
        self.fallback = fallback
        self.length_aware = length_aware
        # On the instance, so that it shows through a wrapper such as activation checkpointing's.
        kind: type = type(self)
        self._forward_arguments = forward_arguments(kind)

    def _parts(self) -> Iterator[tuple[str, Any]]:
        """Name what ``convert`` must reach in this object besides its child modules."""
        return iter(())

    def _place(self, path: str, said: set[str]) -> None:
        self._path = path or type(self).__name__
        self._said = said

    def _say_once(self, topic: str, message: str) -> None:
        """Log a warning, unless a layer of the same model has already spoken on ``topic``."""
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("%s %s", self._path, message)


def drop_in(cls: type[T]) -> type[T]:
    """Register ``cls`` as the replacement for its last base class.

    Unless it has a constructor of its own, it also gets the stock signature plus our options, since
    ``Sequential.append`` looks for ``input_shape`` there.
    """
    stock: Any = cls.__bases__[-1]
    REGISTRY[stock] = cls
    if hasattr(stock, "forward"):
        cls._stock_forward = _renamed(stock.forward, "_stock_forward")  # type: ignore[attr-defined]
    if "__init__" not in vars(cls):

        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            Robust.__init__(self, *args, **kwargs)

        ours = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in DEFAULTS.items()
        ]
        theirs = inspect.signature(stock.__init__).parameters.values()
        signature = inspect.Signature(sorted([*theirs, *ours], key=lambda p: p.kind))
        vars(__init__)["__signature__"] = signature
        cls.__init__ = __init__  # type: ignore[method-assign]
    return cls


def _renamed(function: Any, name: str) -> Any:
    """TorchScript cannot compile ``super().forward``, but it can compile a copy by another name."""
    twin = FunctionType(
        function.__code__, function.__globals__, name, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__, twin.__annotations__ = function.__kwdefaults__, function.__annotations__
    return twin


@dataclass
class ConversionReport:
    """What ``convert`` does to a model. Both fields map a module's path to its class name."""

    changed: dict[str, str] = field(default_factory=dict)
    unrecognised: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        counts = Counter(self.changed.values()).most_common()
        summary = ", ".join(f"{count} {name}" for name, count in counts) or "nothing"
        lines = [f"Made robust: {summary}."]
        lines += [f"Not recognised: {path} ({name})" for path, name in self.unrecognised.items()]
        return "\n".join(lines)


def plan_conversion(model: Any) -> ConversionReport:
    """Report what ``convert`` would change and what it would leave alone, changing nothing.

    Unrecognised are subclasses of a class that we replace, whose code a new class would overwrite,
    compiled TorchScript, and other layers that pad by reflection.
    """
    report = ConversionReport()
    for path, part in _walk(model, "", set()):
        name = type(part).__name__
        if type(part) in REGISTRY:
            report.changed[path or name] = name
        elif not isinstance(part, Robust) and _is_at_risk(part):
            report.unrecognised[path or name] = name
    return report


def convert(model: T, fallback: str = "zeros", length_aware: bool = False) -> T:
    """Make a built model robust in place, and return it.

    Parameters, hooks and ``state_dict`` keys stay as they are. What changed is logged, with a
    warning for what was not recognised; ``plan_conversion`` gives the same as data.

    Arguments
    ---------
    model : module, ``Pretrained`` interface, or a dict or list of them
        Layers that are robust already take the new settings too.
    fallback : str
        ``"zeros"`` or ``"replicate"``: the padding for input too short to reflect.
    length_aware : bool
        Pad each utterance at its own end, so that its batch does not affect it.

    Example
    -------
    >>> from speechbrain.nnet.CNN import Conv1d
    >>> convert(Conv1d(8, 31, in_channels=4))(torch.ones(2, 1, 4)).shape
    torch.Size([2, 1, 8])
    """
    options = {"fallback": fallback, "length_aware": length_aware}
    check_options(options)
    if not isinstance(model, (torch.nn.Module, Mapping, list, tuple, Robust, *REGISTRY)):
        raise TypeError(
            f"convert needs a built module, or a dict or list of them, but got {model!r}. "
            "In YAML, build it with !new: and pass it with !ref."
        )
    report = plan_conversion(model)
    apply_options(model, options)
    if report.unrecognised:
        logger.warning("%s\nTo make a class of yours robust, derive it from robust_sb's.", report)
    else:
        logger.info("%s", report)
    return model


def check_options(options: dict[str, Any]) -> None:
    """Raise ``ValueError`` for an unknown ``fallback`` or ``length_aware``."""
    settings = DEFAULTS | options
    if settings["fallback"] not in FALLBACKS:
        raise ValueError(f"fallback must be 'zeros' or 'replicate', not {settings['fallback']!r}.")
    if settings["length_aware"] not in (True, False):
        raise ValueError(f"length_aware must be True or False, not {settings['length_aware']!r}.")


def apply_options(model: Any, options: dict[str, Any], defaults: dict[str, Any] = DEFAULTS) -> None:
    """Swap classes. Where ``options`` is silent, robust layers keep their setting and new ones get
    ``defaults``."""
    parts = list(_walk(model, "", set()))
    for kind in {type(part) for _, part in parts}:  # Before anything is changed.
        for stock in filter(REGISTRY.__contains__, kind.__mro__):
            check_class(stock, REGISTRY[stock])
    said: set[str] = set()
    for path, part in parts:
        if type(part) in REGISTRY:
            part.__class__ = REGISTRY[type(part)]
        if isinstance(part, Robust):
            current = {name: vars(part).get(name, value) for name, value in defaults.items()}
            part._configure(**current | options)
            part._place(path, said)


def _walk(part: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(part) in seen:
        return
    seen.add(id(part))
    yield path, part
    children: list[tuple[Any, Any]] = []
    if isinstance(part, torch.jit.ScriptModule):
        return
    if isinstance(part, torch.nn.Module):
        children += part.named_children()
    elif isinstance(part, Mapping):
        children += part.items()
    elif isinstance(part, list | tuple):
        children += enumerate(part)
    robust = REGISTRY.get(type(part), type(part))
    if issubclass(robust, Robust):
        children += robust._parts(part)
    for name, child in children:
        yield from _walk(child, f"{path}.{name}" if path else str(name), seen)


def _is_at_risk(part: Any) -> bool:
    return (
        isinstance(part, (torch.jit.ScriptModule, *REFLECTION_PADS, *REGISTRY))
        or getattr(part, "padding_mode", None) == "reflect"
    )
