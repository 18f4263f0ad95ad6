"""The tables from stock's classes and functions to ours."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

OPTIONS = ("fallback", "length_aware")  # None, their default, leaves them unset.
REGISTRY: dict[type, type] = {}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}

T = TypeVar("T")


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
