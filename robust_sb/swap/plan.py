"""What ``convert`` reaches in a model, and how each of its modules will run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from speechbrain import Brain
from speechbrain.inference.interfaces import Pretrained

from robust_sb.compat.torch_internals import wrapped_by
from robust_sb.swap import catalogue, routes
from robust_sb.swap.registry import REGISTRY, robust_class, robust_function

REFLECTION_PADS = (torch.nn.ReflectionPad1d, torch.nn.ReflectionPad2d, torch.nn.ReflectionPad3d)

BATCHED, BY_ROW, NOT_EXACT = "batched", "row by row", "batched, with batch statistics"
_WAYS = {routes.ROWS: BY_ROW, routes.STATISTICS: NOT_EXACT}


@dataclass
class ConversionReport:
    """What ``convert`` does to a model, by module path.

    Attributes
    ----------
    changed : dict
        The class name of each module that gets a class of ours, and a Brain's losses by key.
    unrecognised : dict
        The same for those that may fail on short input and are left alone: subclasses of a class
        that we replace, compiled TorchScript, and other layers that pad by reflection.
    runs : dict
        How each module runs under ``length_aware=True``, in its present training mode:
        ``"batched"``, ``"row by row"`` or ``"batched, with batch statistics"``.
    """

    changed: dict[str, str] = field(default_factory=dict)
    unrecognised: dict[str, str] = field(default_factory=dict)
    runs: dict[str, str] = field(default_factory=dict)
    _exceptions: list[str] = field(default_factory=list, repr=False, compare=False)

    def summary(self) -> str:
        """The classes that change, and the modules that are not recognised."""
        counts = Counter(self.changed.values()).most_common()
        summary = ", ".join(f"{count} {name}" for name, count in counts) or "nothing"
        lines = [f"Made robust: {summary}."]
        lines += [f"Not recognised: {path} ({name})" for path, name in self.unrecognised.items()]
        return "\n".join(lines)

    def __str__(self) -> str:
        return "\n".join([self.summary(), *self._exceptions])


class Step(NamedTuple):
    """A module that is given frames, and whether a caller can reach it with carried lengths."""

    route: str
    is_entry: bool
    is_outermost: bool


def plan_conversion(model: Any) -> ConversionReport:
    """Report what ``convert`` would change and how each module would run, changing nothing.

    Example
    -------
    >>> from speechbrain.nnet import CNN, normalization as norms
    >>> layers = CNN.Conv1d(4, 3, in_channels=4), norms.GroupNorm(input_size=4, num_groups=2)
    >>> print(plan_conversion(torch.nn.Sequential(*layers)))
    Made robust: 1 Conv1d.
    With length_aware, 1 (GroupNorm) runs row by row.
    """
    report, steps = ConversionReport(), steps_of(model)
    inherited: dict[str, str] = {}
    for path, part in walk(model):
        name = type(part).__name__
        if type(part) in REGISTRY:
            report.changed[path or name] = name
        elif isinstance(model, Brain) and "." not in path and robust_function(part) is not part:
            report.changed[path] = getattr(part, "func", part).__name__
        elif not hasattr(part, "_configure") and _is_at_risk(part):
            report.unrecognised[path or name] = name
        way = inherited.get(path.rpartition(".")[0], BATCHED)
        if id(part) in steps:
            way = _WAYS.get(steps[id(part)].route, BATCHED)
            if way != BATCHED:
                label = f"{path} ({name})" if path else name
                report._exceptions.append(f"With length_aware, {label} runs {way}.")
        inherited[path] = way
        if isinstance(part, torch.nn.Module):
            report.runs[path or name] = way
    return report


def walk(part: Any, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Each module, container and other part that ``convert`` reaches, once, with its path."""
    if seen is None:
        catalogue.load_optional()
        seen = set()
    if id(part) not in seen:
        seen.add(id(part))
        yield path, part
        for name, child in _held_by(part):
            yield from walk(child, f"{path}.{name}" if path else str(name), seen)


def steps_of(model: Any) -> dict[int, Step]:
    """The ``Step`` of each module that has one, by ``id``."""
    catalogue.load_optional()
    steps: dict[int, Step] = {}

    def visit(part: Any, dim: int, is_entry: bool, is_outermost: bool) -> None:
        if _is_holder(part):
            for _, child in _held_by(part):
                visit(child, dim, is_entry, is_outermost)
            return
        if not isinstance(part, torch.nn.Module):
            return
        if id(part) in steps and (steps[id(part)].is_entry or not is_entry):
            return
        kind = robust_class(part)
        rule = routes.rule_of(kind)
        route = rule
        if rule not in (routes.OURS, routes.DECLARED):
            route = routes.route(part, dim, _likely_ndim(part))
        steps[id(part)] = Step(route, is_entry, is_outermost)
        if route == routes.OURS:
            for _, child, child_dim in kind._fed(part):
                visit(child, child_dim, False, False)
        elif route == routes.WRAPPER:
            visit(wrapped_by(part), dim, True, is_outermost)
        elif route == routes.CHAIN or (route == routes.DECLARED and is_entry):
            for child in part.children():
                visit(child, dim, is_entry, False)

    visit(model, 1, True, True)
    return steps


def _likely_ndim(module: torch.nn.Module) -> int:
    """Batch, time, and as many more axes as a norm in ``module`` spans."""
    spans = [len(getattr(part, "normalized_shape", ())) for part in module.modules()]
    return 2 + max(1, *spans)


def hparams_of(brain: Brain) -> dict[str, Any]:
    """The table behind ``brain.hparams``, which a Brain need not have."""
    return vars(brain.hparams) if hasattr(brain, "hparams") else {}


def _is_holder(part: Any) -> bool:
    if isinstance(part, torch.jit.ScriptModule):
        return False
    if isinstance(part, torch.nn.Module):
        return type(part).forward is torch.nn.Module.forward or isinstance(part, Pretrained)
    return isinstance(part, Brain | Mapping | list | tuple)


def _held_by(part: Any) -> list[tuple[Any, Any]]:
    held: list[tuple[Any, Any]] = []
    if isinstance(part, torch.jit.ScriptModule):
        return held
    if isinstance(part, torch.nn.Module):
        held += part.named_children()
    elif isinstance(part, Brain):
        held += [*part.modules.items(), *hparams_of(part).items()]
    elif isinstance(part, Mapping):
        held += part.items()
    elif isinstance(part, list | tuple):
        held += enumerate(part)
    if hasattr(robust_class(part), "_parts"):
        held += robust_class(part)._parts(part)
    return held


def _is_at_risk(part: Any) -> bool:
    return (
        isinstance(part, (torch.jit.ScriptModule, *REFLECTION_PADS, *REGISTRY))
        or getattr(part, "padding_mode", None) == "reflect"
    )
