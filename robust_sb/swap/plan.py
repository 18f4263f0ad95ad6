"""What ``convert`` reaches in a model, and how each of its modules will run."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from speechbrain import Brain
from speechbrain.inference.interfaces import Pretrained
from torch.nn.parallel import DataParallel

from robust_sb.compat.torch_internals import is_compiled, wrapped_by
from robust_sb.core.snapshot import is_users
from robust_sb.swap import auditing, routes
from robust_sb.swap.registry import REGISTRY, load_twins, robust_class, robust_function

REFLECTION_PADS = (torch.nn.ReflectionPad1d, torch.nn.ReflectionPad2d, torch.nn.ReflectionPad3d)


@dataclass
class ConversionReport:
    """What ``convert`` does to a model, by module path.

    Attributes
    ----------
    changed : dict
        The class name of each module that gets a class of ours, and a Brain's losses by key.
    unrecognised : dict
        The same for those that keep their class, so that short input is extended for them:
        subclasses of a class that we replace, TorchScript, and other layers that pad by reflection.
    runs : dict
        How each module runs under ``length_aware=True``: ``"batched"``, unless it is TorchScript or
        an audit has sent it ``"row by row"`` or ``"on the padded batch"``.
    """

    changed: dict[str, str] = field(default_factory=dict)
    unrecognised: dict[str, str] = field(default_factory=dict)
    runs: dict[str, str] = field(default_factory=dict)
    _exceptions: list[str] = field(default_factory=list, repr=False, compare=False)
    _subclasses: dict[type, str] = field(default_factory=dict, repr=False, compare=False)

    def advice(self) -> str:
        """For the user's subclasses of a class that we replace. Empty if there is none."""
        remedy = "To make it robust, derive it from robust_sb's twin of its base class."
        return "\n".join(f"Not recognised: {each}. {remedy}" for each in self._subclasses.values())

    def summary(self) -> str:
        """The classes that change, and the modules that are not recognised."""
        counts = Counter(self.changed.values()).most_common()
        summary = ", ".join(f"{count} {name}" for name, count in counts) or "nothing"
        lines = [f"Made robust: {summary}."]
        lines += [f"Not recognised: {path} ({name})" for path, name in self.unrecognised.items()]
        return "\n".join(lines)

    def __str__(self) -> str:
        return "\n".join([self.summary(), *self._exceptions])


def plan_conversion(model: object) -> ConversionReport:
    """Report what ``convert`` would change and how each module would run, changing nothing.

    Example
    -------
    >>> from speechbrain.nnet import CNN
    >>> print(plan_conversion(torch.nn.Sequential(CNN.Conv1d(4, 3, in_channels=4))))
    Made robust: 1 Conv1d.
    """
    report = ConversionReport()
    inherited: dict[str, Any] = {}
    for path, part in walk(model):
        name = type(part).__name__
        if type(part) in REGISTRY:
            report.changed[path or name] = name
        elif isinstance(model, Brain) and "." not in path and robust_function(part) is not part:
            report.changed[path] = getattr(part, "func", part).__name__
        elif not hasattr(part, "_configure") and _is_at_risk(part):
            report.unrecognised[path or name] = name
            if isinstance(part, (*REGISTRY,)) and is_users(type(part).__module__):
                report._subclasses.setdefault(type(part), f"{path or name} ({name})")
        way = inherited.get(path.rpartition(".")[0], auditing.Rung.RAGGED)
        if isinstance(part, torch.nn.Module):
            if way == auditing.Rung.RAGGED and (way := _rung_of(part)) != auditing.Rung.RAGGED:
                label = f"{path} ({name})" if path else name
                report._exceptions.append(f"With length_aware, {label} runs {way.value}.")
            report.runs[path or name] = way.value
        inherited[path] = way
    return report


def walk(part: object, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Each module, container and other part that ``convert`` reaches, once, with its path."""
    if seen is None:
        seen = set()
    if id(part) not in seen:
        seen.add(id(part))
        load_twins(type(part))
        yield path, part
        for name, child in _held_by(part):
            yield from walk(child, f"{path}.{name}" if path else str(name), seen)


def foreign_modules(model: object) -> dict[int, bool]:
    """The modules that a ragged tensor goes into, by ``id``, and whether each is outermost."""
    found: dict[int, bool] = {}

    def visit(part: object, is_outermost: bool, dim: int | None = None) -> None:
        """``dim`` is set within a class of ours, which calls its children by their routes."""
        if _is_holder(part):
            for _, child in _held_by(part):
                visit(child, is_outermost, dim)
            return
        if not isinstance(part, torch.nn.Module) or found.get(id(part), -1) >= is_outermost:
            return
        kind = robust_class(part)
        if routes.rule_of(kind) == routes.OURS:
            for _, child, child_dim in kind._children_with_frames(part):
                visit(child, False, child_dim)
        elif (inner := wrapped_by(part)) is not None:
            if isinstance(part, DataParallel) or is_compiled(part):
                found[id(part)] = False
            visit(inner, is_outermost)
        elif dim and (route := routes.route(part, dim, _likely_ndim(part))) != routes.FOREIGN:
            for child in part.children() if route == routes.CHAIN else ():
                visit(child, False, dim)
        elif not getattr(kind, "_unwraps_ragged", False):
            found[id(part)] = is_outermost
            for _, child in _held_by(part):
                visit(child, False)

    visit(model, True)
    return found


def _rung_of(module: torch.nn.Module) -> Any:
    record = auditing.record_of(module)
    is_unaudited_script = isinstance(module, torch.jit.ScriptModule) and not record.audits
    return auditing.Rung.BY_ROW if is_unaudited_script else record.rung


def _likely_ndim(module: torch.nn.Module) -> int:
    """Batch, time, and as many more axes as a norm in ``module`` spans."""
    spans = [len(getattr(part, "normalized_shape", ())) for part in module.modules()]
    return 2 + max(1, *spans)


def hparams_of(model: object) -> dict[str, Any]:
    """The table behind ``model.hparams``, which a Brain or an interface need not have."""
    return vars(model.hparams) if hasattr(model, "hparams") else {}


def is_pipeline(part: object) -> bool:
    """Whether it is a pipeline of transformers."""
    return isinstance(part, getattr(sys.modules.get("transformers.pipelines.base"), "Pipeline", ()))


def _is_holder(part: object) -> bool:
    if isinstance(part, torch.jit.ScriptModule) or wrapped_by(part) is not None:
        return False
    if isinstance(part, torch.nn.Module):
        return type(part).forward is torch.nn.Module.forward or isinstance(part, Pretrained)
    return isinstance(part, Brain | Mapping | list | tuple) or is_pipeline(part)


def _held_by(part: Any) -> list[tuple[Any, Any]]:
    held: list[tuple[Any, Any]] = []
    if isinstance(part, torch.jit.ScriptModule):
        return held
    if isinstance(part, torch.nn.Module):
        held += part.named_children()
    elif isinstance(part, Brain):
        held += [*part.modules.items(), *hparams_of(part).items()]
    elif is_pipeline(part):
        held += [("model", part.model)]
    elif isinstance(part, Mapping):
        held += part.items()
    elif isinstance(part, list | tuple):
        held += enumerate(part)
    if hasattr(robust_class(part), "_parts"):
        held += robust_class(part)._parts(part)
    elif isinstance(part, Pretrained):  # There is no telling which of these its methods use.
        modules = hparams_of(part).items()
        held += [(f"hparams.{k}", v) for k, v in modules if isinstance(v, torch.nn.Module)]
    return held


def _is_at_risk(part: object) -> bool:
    return (
        isinstance(part, (torch.jit.ScriptModule, *REFLECTION_PADS, *REGISTRY))
        or getattr(part, "padding_mode", None) == "reflect"
    )
