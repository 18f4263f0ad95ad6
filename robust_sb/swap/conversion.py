"""``convert``, which gives each stock object the robust class that the registry has for it."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from speechbrain import Brain
from speechbrain.inference.interfaces import Pretrained

from robust_sb.compat import stored
from robust_sb.compat.torch_internals import intercept_calls, interceptor_of, release_calls
from robust_sb.compat.upstream import check_class
from robust_sb.ragged.notices import Notices, Site
from robust_sb.swap import auditing, defaults
from robust_sb.swap.brain import PreparesBatches, mix_in
from robust_sb.swap.entry import intercepted, intercepted_method
from robust_sb.swap.given import names_for_lengths, parameters
from robust_sb.swap.plan import foreign_modules, hparams_of, is_pipeline, plan_conversion, walk
from robust_sb.swap.registry import OPTIONS, REGISTRY, load_twins, robust_function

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
    _unwraps_ragged: ClassVar[bool] = False
    _is_unset = False  # Whether nobody has chosen ``length_aware``. See ``defaults.UNSET``.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = _take_options(kwargs)
        self._build(*args, **kwargs)
        apply_options(self, options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        getattr(super(), "__setstate__", vars(self).update)(state)
        stored.upgrade_layer(self, Notices)

    def _build_borrowing(self, *args: Any, **kwargs: Any) -> None:
        """Construct a searcher without converting its modules, which are the model's."""
        options = _take_options(kwargs)
        self._build(*args, **kwargs)
        (choice,) = defaults.choices([self], options.get("length_aware"))
        self._choose(choice, options.get("fallback", FALLBACKS[0]))
        self._place("", Notices(strict=options.get("strict", False)))

    def _build(self, *args: Any, **kwargs: Any) -> None:
        _check_upstream(type(self))
        super().__init__(*args, **kwargs)

    def _choose(self, choice: str, fallback: str) -> None:
        vars(self).update({defaults.CHOICE: choice, "_is_unset": choice == defaults.UNSET})
        self._configure(fallback, defaults.is_any_on([choice]))

    def _configure(self, fallback: str, length_aware: bool) -> None:
        self.fallback = fallback
        self.length_aware = length_aware

    def _parts(self) -> Iterator[tuple[str, Any]]:
        """Name what ``convert`` must reach in this object besides its child modules."""
        return iter(())

    def _place(self, path: str, notices: Notices) -> None:
        self._path: str = path or type(self).__name__
        self._site = Site(path, notices, self.length_aware or self._is_unset)

    def _warn_once(self, topic: str, message: str) -> None:
        """Log a warning, unless a layer of the same model has already spoken on ``topic``."""
        self._site.warn(topic, f"{self._path} {message}")


def convert(
    model: T,
    fallback: str | None = None,
    length_aware: bool | None = None,
    strict: bool | None = None,
) -> T:
    """Make a built model robust in place, and return it.

    Parameters, hooks and ``state_dict`` keys stay as they are. What changed is logged, and
    ``plan_conversion`` gives it as data. An option that you leave out stays as it was.

    Arguments
    ---------
    model : module, ``Pretrained`` interface, ``Brain``, transformers pipeline, or a dict or list
        Layers that are robust already take the new settings too. Of a Brain, the modules and the
        features, searchers and losses in its ``hparams`` are converted. With ``length_aware``, its
        batches then carry their lengths.
    fallback : str
        ``"zeros"``, the default, or ``"replicate"``: the padding for input too short to reflect.
    length_aware : bool
        Give each utterance the result that it gets alone, whatever its batch. Unset, that holds for
        interfaces and pretrained models. Other modules keep stock's arithmetic on stock's
        arguments, and use the lengths that come by ``carry`` or in an argument that we add.
    strict : bool
        With ``length_aware``, raise ``InexactError`` instead of warning where that fails.

    Example
    -------
    >>> from speechbrain.nnet.CNN import Conv1d
    >>> convert(Conv1d(8, 31, in_channels=4))(torch.ones(2, 1, 4)).shape
    torch.Size([2, 1, 8])
    """
    options = _take_options({"fallback": fallback, "length_aware": length_aware, "strict": strict})
    load_twins(type(model))
    kinds = torch.nn.Module, Brain, Mapping, list, tuple, Robust, *REGISTRY
    if not (isinstance(model, kinds) or is_pipeline(model)):
        raise TypeError(
            f"convert needs a built module or Brain, or a dict or list of them, but got {model!r}. "
            "In YAML, build it with !new: and pass it with !ref."
        )
    report = plan_conversion(model)
    apply_options(model, options)
    logger.info("%s", report.summary())
    if advice := report.advice():
        logger.warning("%s", advice)
    return model


def _take_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Remove our options from ``kwargs``, and return those that are set."""
    options = {name: kwargs.pop(name, None) for name in (*OPTIONS, "strict")}
    check_options(options)
    return {name: value for name, value in options.items() if value is not None}


def check_options(options: dict[str, Any]) -> None:
    """Raise ``ValueError`` for an unknown ``fallback`` or ``length_aware``."""
    fallback, length_aware = map(options.get, OPTIONS)
    if fallback not in (*FALLBACKS, None):
        raise ValueError(f"fallback must be 'zeros' or 'replicate', not {fallback!r}.")
    if length_aware not in (True, False, None):
        raise ValueError(f"length_aware must be True or False, not {length_aware!r}.")


def apply_options(
    model: object, options: dict[str, Any], unset: bool | None = None, fallback: str = FALLBACKS[0]
) -> None:
    """Swap classes. Where ``options`` is silent, each part keeps what it has.

    One that has nothing yet gets ``fallback``, and is length-aware as ``unset`` says.
    """
    found = list(walk(model))
    parts, by_path = [part for _, part in found], dict(found)
    for kind in set(map(type, parts)):  # Before anything is changed.
        _check_upstream(kind)
    was_strict = any(notices.strict for notices in map(_notices_of, parts) if notices)
    notices = Notices(strict=options.get("strict", was_strict))
    chosen = defaults.choices(parts, options.get("length_aware"), unset)
    for (path, part), choice in zip(found, chosen, strict=True):
        if type(part) in REGISTRY:
            part.__class__ = REGISTRY[type(part)]
        if isinstance(part, Robust):
            part._choose(choice, options.get("fallback", vars(part).get("fallback", fallback)))
            part._place(path, notices)
            vars(part)["_is_in_stock_code"] = _is_in_stock_code(path, by_path)
        elif defaults.is_pretrained(part):
            vars(part)[defaults.CHOICE] = choice
        elif is_pipeline(part) and choice != defaults.OFF:
            _ask_for_masks(part)
        if isinstance(part, Brain):
            _convert_brain(part, options, notices)
    _open_to_lengths(model, dict(zip(map(id, parts), chosen, strict=True)), notices)


def revert(model: object) -> None:
    """Give each robust object its stock class, to see what stock makes of the same weights."""
    apply_options(model, {"length_aware": False})
    stock_classes = {robust: stock for stock, robust in REGISTRY.items()}
    for _, part in list(walk(model)):
        if type(part) in stock_classes:
            part.__class__ = stock_classes[type(part)]
        if isinstance(part, torch.nn.Module):
            release_calls(part)
            vars(part).pop(defaults.CHOICE, None)


def _convert_brain(brain: Brain, options: dict[str, Any], notices: Notices) -> None:
    hparams = hparams_of(brain)
    hparams.update({key: robust_function(value) for key, value in hparams.items()})
    if options.get("length_aware"):
        mix_in(brain, PreparesBatches)
        brain._robust_sb_convert_again = partial(apply_options, brain, {"length_aware": True})
    if isinstance(brain, PreparesBatches):
        brain._robust_sb_notices = notices
        if "length_aware" in options:
            brain._robust_sb_carries_lengths = options["length_aware"]


def _notices_of(part: object) -> Notices | None:
    state = getattr(part, "__dict__", {})
    site = state.get("_site") or next(iter(getattr(interceptor_of(part), "args", ())), None)
    return site.notices if isinstance(site, Site) else state.get("_robust_sb_notices")


def _is_in_stock_code(path: str, parts: dict[str, Any]) -> bool:
    """Whether the module that calls the one at ``path`` has SpeechBrain's ``forward``, or ours."""
    while path:
        path = path.rpartition(".")[0]
        home = getattr(getattr(type(parts.get(path)), "forward", None), "__module__", "torch.")
        if not home.startswith("torch."):
            return home.startswith(("speechbrain.", "robust_sb."))
    return False


def _ask_for_masks(pipeline: Any) -> None:
    """Have a pipeline's extractor return the attention mask, which holds the lengths."""
    if hasattr(pipeline.feature_extractor, "return_attention_mask"):
        pipeline.feature_extractor.return_attention_mask = True


def _check_upstream(kind: type) -> None:
    for stock in filter(REGISTRY.__contains__, kind.__mro__):
        check_class(stock, REGISTRY[stock])


def _open_to_lengths(model: object, chosen: dict[int, str], notices: Notices) -> None:
    """Intercept the calls of the modules that a ragged tensor goes into."""
    foreign = foreign_modules(model)
    for path, part in walk(model):
        choice = chosen.get(id(part))
        if id(part) in foreign and not hasattr(type(part), "_takes_frames"):
            _intercept(part, Site(path, notices, exact=True), foreign[id(part)], choice)
        elif isinstance(part, Pretrained) and not isinstance(part, Robust):
            _intercept(part, Site(path, notices, exact=True), False, choice)


def _intercept(module: Any, site: Site, is_outermost: bool, choice: str | None) -> None:
    handlers = {name: partial(intercepted_method, site, name) for name in _audited_methods(module)}
    handlers["forward"] = partial(intercepted, site, is_outermost)
    if defaults.is_pretrained(module) and choice not in (defaults.UNSET, defaults.OFF):
        handlers = {
            name: partial(auditing.call_pretrained, site, name, run)
            for name, run in handlers.items()
        }
        is_a_generator = hasattr(type(module), "generate") and hasattr(module, "generation_config")
        if is_a_generator and module.config.is_encoder_decoder:
            handlers["generate"] = partial(auditing.generate, site)
    intercept_calls(module, handlers.pop("forward"), **handlers)
    vars(module)[defaults.CHOICE] = choice


def _audited_methods(module: object) -> list[str]:
    """The methods to intercept. In an interface, those are the public ones that take lengths."""
    kind, names = type(module), list(AUDITED_METHODS)
    if isinstance(module, Pretrained):
        names = [name for name in dir(kind) if name[0] != "_" and name != "forward"]
    found = [name for name in names if inspect.isfunction(inspect.getattr_static(kind, name, None))]
    if isinstance(module, Pretrained):
        return [name for name in found if names_for_lengths(parameters(getattr(kind, name)))]
    return found
