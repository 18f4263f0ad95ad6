"""``convert``, which gives each stock object the robust class that the registry has for it."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from speechbrain import Brain

from robust_sb.compat.torch_internals import intercept_calls, release_calls
from robust_sb.compat.upstream import check_class
from robust_sb.ragged.notices import Notices, Site
from robust_sb.swap.brain import PreparesBatches, mix_in
from robust_sb.swap.entry import intercepted, intercepted_method
from robust_sb.swap.plan import ConversionReport, foreign_modules, hparams_of, plan_conversion, walk
from robust_sb.swap.registry import DEFAULTS, REGISTRY, drop_in, robust_function

__all__ = ["REGISTRY", "ConversionReport", "Robust", "convert", "drop_in", "plan_conversion"]

logger = logging.getLogger(__name__)

FALLBACKS = ("zeros", "replicate")
AUDITED_METHODS = ("encode", "decode", "inference")  # Besides the call of a module.

T = TypeVar("T")


class Robust:
    """Base of every robust class: ``class Conv1d(Robust, stock.Conv1d)``.

    It builds the stock object, then converts that object and all that it holds. ``convert`` skips
    constructors, so any further state needs a class-level default or belongs in ``_configure``.
    """

    _stock: ClassVar[Any]
    _stock_forward: ClassVar[Any]
    # Set where ``forward`` has stock's lengths argument, and takes a ragged tensor off by itself.
    _takes_it_off: ClassVar[bool] = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = _take_options(kwargs)
        self._build(*args, **kwargs)
        apply_options(self, options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        getattr(super(), "__setstate__", vars(self).update)(state)
        if "_said" in state:  # A pickle from version 0.1.0.
            vars(self).pop("_forward_arguments", None)
            self._configure(self.fallback, self.length_aware)
            path = "" if self._path == type(self).__name__ else self._path
            self._place(path, Notices(vars(self).pop("_said")))

    def _build_borrowing(self, *args: Any, **kwargs: Any) -> None:
        """The constructor of a searcher, which must not convert the model that is being trained."""
        options = _take_options(kwargs)
        self._build(*args, **kwargs)
        notices = Notices(strict=options.pop("strict", False))
        self._configure(**DEFAULTS | options)
        self._place("", notices)

    def _build(self, *args: Any, **kwargs: Any) -> None:
        _check_upstream(type(self))
        super().__init__(*args, **kwargs)

    def _configure(self, fallback: str, length_aware: bool) -> None:
        self.fallback = fallback
        self.length_aware = length_aware

    def _parts(self) -> Iterator[tuple[str, Any]]:
        """Name what ``convert`` must reach in this object besides its child modules."""
        return iter(())

    def _place(self, path: str, notices: Notices) -> None:
        self._path: str = path or type(self).__name__
        self._site = Site(path, notices, self.length_aware)

    def _say_once(self, topic: str, message: str) -> None:
        """Log a warning, unless a layer of the same model has already spoken on ``topic``."""
        self._site.say(topic, f"{self._path} {message}")


def convert(
    model: T, fallback: str = "zeros", length_aware: bool = False, strict: bool = False
) -> T:
    """Make a built model robust in place, and return it.

    Parameters, hooks and ``state_dict`` keys stay as they are. What changed is logged, with a
    warning for what was not recognised; ``plan_conversion`` gives the same as data.

    Arguments
    ---------
    model : module, ``Pretrained`` interface, ``Brain``, or a dict or list of them
        Layers that are robust already take the new settings too. Of a Brain, the modules and the
        features, searchers and losses in its ``hparams`` are converted. With ``length_aware``, its
        batches then carry their lengths.
    fallback : str
        ``"zeros"`` or ``"replicate"``: the padding for input too short to reflect.
    length_aware : bool
        Give each utterance the result that it gets alone, whatever its batch.
    strict : bool
        With ``length_aware``, raise ``InexactError`` instead of warning where that fails.

    Example
    -------
    >>> from speechbrain.nnet.CNN import Conv1d
    >>> convert(Conv1d(8, 31, in_channels=4))(torch.ones(2, 1, 4)).shape
    torch.Size([2, 1, 8])
    """
    options = {"fallback": fallback, "length_aware": length_aware, "strict": strict}
    check_options(options)
    if not isinstance(model, (torch.nn.Module, Brain, Mapping, list, tuple, Robust, *REGISTRY)):
        raise TypeError(
            f"convert needs a built module or Brain, or a dict or list of them, but got {model!r}. "
            "In YAML, build it with !new: and pass it with !ref."
        )
    report = plan_conversion(model)
    apply_options(model, options)
    if report.unrecognised:
        remedy = "To make a class of yours robust, derive it from robust_sb's."
        logger.warning("%s\n%s", report.summary(), remedy)
    else:
        logger.info("%s", report.summary())
    return model


def _take_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    options = {name: kwargs.pop(name) for name in (*DEFAULTS, "strict") if name in kwargs}
    check_options(options)
    return options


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
    parts = list(walk(model))
    for kind in {type(part) for _, part in parts}:  # Before anything is changed.
        _check_upstream(kind)
    was_strict = isinstance(model, Robust) and "_site" in vars(model) and model._site.notices.strict
    notices = Notices(strict=options.get("strict", was_strict))
    settings = {name: value for name, value in options.items() if name in DEFAULTS}
    for path, part in parts:
        if type(part) in REGISTRY:
            part.__class__ = REGISTRY[type(part)]
        if isinstance(part, Robust):
            current = {name: vars(part).get(name, value) for name, value in defaults.items()}
            part._configure(**current | settings)
            part._place(path, notices)
        if isinstance(part, torch.nn.Module) and options.get("length_aware") is False:
            release_calls(part)
        if isinstance(part, Brain):
            _convert_brain(part, options, notices)
    if (defaults | options)["length_aware"]:
        _open_to_lengths(model, parts, notices)


def revert(model: Any) -> None:
    """Give each robust object its stock class, to see what stock makes of the same weights."""
    apply_options(model, {"length_aware": False})
    stock_classes = {robust: stock for stock, robust in REGISTRY.items()}
    for _, part in list(walk(model)):
        if type(part) in stock_classes:
            part.__class__ = stock_classes[type(part)]


def _convert_brain(brain: Any, options: dict[str, Any], notices: Notices) -> None:
    hparams = hparams_of(brain)
    hparams.update({key: robust_function(value) for key, value in hparams.items()})
    if options.get("length_aware"):
        mix_in(brain, PreparesBatches)
        brain._robust_sb_convert_again = partial(apply_options, brain, options)
        brain._robust_sb_notices = notices
    if isinstance(brain, PreparesBatches) and "length_aware" in options:
        brain._robust_sb_carries_lengths = options["length_aware"]


def _check_upstream(kind: type) -> None:
    for stock in filter(REGISTRY.__contains__, kind.__mro__):
        check_class(stock, REGISTRY[stock])


def _open_to_lengths(model: Any, parts: list[tuple[str, Any]], notices: Notices) -> None:
    """Intercept the calls of the modules that a ragged tensor goes into."""
    foreign = foreign_modules(model)
    for path, part in parts:
        if id(part) in foreign and not hasattr(type(part), "_takes_frames"):
            site = Site(path, notices, exact=True)
            methods = {
                name: partial(intercepted_method, site, name)
                for name in AUDITED_METHODS
                if inspect.isfunction(inspect.getattr_static(type(part), name, None))
            }
            intercept_calls(part, partial(intercepted, site, foreign[id(part)]), **methods)
