"""The tables from stock's classes and functions to ours, and the imports that fill them."""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

OPTIONS = ("fallback", "length_aware")  # None, their default, leaves them unset.
REGISTRY: dict[type, type] = {}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}

T = TypeVar("T")
# The packages that mirror SpeechBrain's. What needs an optional library is in OPTIONAL instead.
MIRRORED = ("augment", "decoders", "inference", "lobes", "nnet", "processing")
# SpeechBrain's wrappers of transformers, each with its module.
PRETRAINED = {name: name.lower() for name in ("Wav2Vec2", "WavLM", "HuBERT", "Whisper")}
PRETRAINED["WeightedSSLModel"] = "weighted_ssl"
# Ours by the module that they build on. A model can hold its classes only once it is imported.
OPTIONAL = {
    f"speechbrain.{package}.{module}": f"robust_sb.{package}.{module}"
    for package in ("integrations.huggingface", "lobes.models.huggingface_transformers")
    for module in PRETRAINED.values()
} | {
    f"transformers.models.{family}.modeling_{family}": "robust_sb.integrations.huggingface.bare"
    for family in ("wav2vec2", "wavlm", "hubert")
}
OPTIONAL["torchaudio.models"] = "robust_sb.integrations.torchaudio_models"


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
    return REGISTRY.get(type(part), type(part))


def robust_function(value: Any) -> Any:
    """Our replacement for a stock function, also inside YAML's partials. Else ``value``."""
    if isinstance(value, FunctionType):
        return FUNCTIONS.get(value, value)
    if type(value) is not partial:
        return value
    function = robust_function(value.func)
    keywords = {name: robust_function(item) for name, item in value.keywords.items()}
    is_same = all(keywords[name] is item for name, item in value.keywords.items())
    return (
        value if is_same and function is value.func else partial(function, *value.args, **keywords)
    )


def _renamed(function: Any, name: str) -> Any:
    """TorchScript cannot compile ``super().forward``, but it can compile a copy by another name."""
    twin = FunctionType(
        function.__code__, function.__globals__, name, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__, twin.__annotations__ = function.__kwdefaults__, function.__annotations__
    return twin


def load() -> None:
    """Import each module of the mirrored packages, which registers its classes."""
    for name in MIRRORED:
        package = importlib.import_module(f"robust_sb.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if module.name not in OPTIONAL.values():
                importlib.import_module(module.name)


def load_optional() -> None:
    """Register the classes for those optional libraries that the program uses."""
    for library, ours in OPTIONAL.items():
        if library in sys.modules:
            importlib.import_module(ours)


def pretrained_exports(package: str) -> Callable[[str], type]:
    """A ``__getattr__`` for ``package`` that imports a ``PRETRAINED`` class when it is named."""

    def find(name: str) -> type:
        if name not in PRETRAINED:
            raise AttributeError(
                f"{package} has no {name}. Its classes are {', '.join(PRETRAINED)}."
            )
        return getattr(importlib.import_module(f"{package}.{PRETRAINED[name]}"), name)

    return find
