"""The tables from stock's classes and functions to ours, filled as those are met."""

import importlib
import inspect
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

from robust_sb.compat.upstream import explaining_imports
from robust_sb.swap.given import Function

OPTIONS = ("fallback", "length_aware")  # None, their default, leaves them unset.
REGISTRY: dict[type, type] = {}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}

T = TypeVar("T")
# SpeechBrain's wrappers of transformers, each with its module.
PRETRAINED = {name: name.lower() for name in ("Wav2Vec2", "WavLM", "HuBERT", "Whisper")}
PRETRAINED["WeightedSSLModel"] = "weighted_ssl"
# Where the twins of a module's classes are. Those of SpeechBrain's lie at the same path.
_TWINS = {
    r"speechbrain\.((?:decoders|inference|integrations|lobes|nnet|processing)\..*)": r"\1",
    r"transformers\.models\.(wav2vec2|wavlm|hubert)\..*": "integrations.huggingface.bare",
    r"torchaudio\.models\..*": "integrations.torchaudio_models",
}


def drop_in(cls: type[T]) -> type[T]:
    """Register ``cls`` as the replacement for its last base class.

    Unless it has a constructor of its own, it also gets the stock signature plus our options, since
    ``Sequential.append`` looks for ``input_shape`` there.
    """
    stock: Any = cls.__bases__[-1]
    REGISTRY[stock] = cls
    cls._stock = stock  # type: ignore[attr-defined]
    if hasattr(stock, "forward"):
        cls._stock_forward = _renamed(stock.forward, "_stock_forward")  # type: ignore[attr-defined]
    if "__init__" not in vars(cls):

        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            super(cls, self).__init__(*args, **kwargs)  # type: ignore[misc]

        ours = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in OPTIONS
        ]
        theirs = inspect.signature(stock.__init__).parameters.values()
        signature = inspect.Signature(sorted([*theirs, *ours], key=lambda p: p.kind))
        vars(__init__)["__signature__"] = signature
        cls.__init__ = __init__  # type: ignore[method-assign]
    return cls


def derive(base: type, stock: type, module: str) -> Any:
    """Make and register a class that adds nothing to its two bases, for the ``module`` named."""
    members = {"__module__": module, "__doc__": base.__doc__}
    return drop_in(type(stock.__name__, (base, stock), members))


def robust_class(part: object) -> Any:
    """The class that ``part`` has, or will have once it is converted."""
    load_twins(type(part))
    return REGISTRY.get(type(part), type(part))


def robust_function(value: object) -> Any:
    """Our replacement for a stock function, also inside YAML's partials. Else ``value``."""
    if isinstance(value, FunctionType):
        load_twins(value)
        return FUNCTIONS.get(value, value)
    if type(value) is not partial:
        return value
    function = robust_function(value.func)
    keywords = {name: robust_function(item) for name, item in value.keywords.items()}
    is_same = all(keywords[name] is item for name, item in value.keywords.items())
    return (
        value if is_same and function is value.func else partial(function, *value.args, **keywords)
    )


def _renamed(function: Function, name: str) -> Any:
    """TorchScript cannot compile ``super().forward``, but it can compile a copy by another name."""
    twin = FunctionType(
        function.__code__, function.__globals__, name, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__, twin.__annotations__ = function.__kwdefaults__, function.__annotations__
    return twin


def load_twins(stock: Any) -> None:
    """Import our twins of a class and its bases, or of a function, which registers them."""
    for each in getattr(stock, "__mro__", [stock]):
        _load_twins_in(str(each.__module__))


@cache
def _load_twins_in(module: str) -> None:
    for pattern, ours in _TWINS.items():
        path = (match := re.fullmatch(pattern, module)) and match.expand(ours)
        if path and (Path(__file__).parents[1] / f"{path.replace('.', '/')}.py").exists():
            with explaining_imports():
                importlib.import_module(f"robust_sb.{path}")
