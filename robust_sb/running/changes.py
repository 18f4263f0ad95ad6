"""What training changed in a recipe's objects, stored so that another process can take it over.

A checkpoint holds only the recipe's recoverables. The rest, such as a metric that training filled,
is found by comparing the recipe's objects with what they were before the first epoch. An object
that was there by then is stored as the route to it, which a restarted script also has. So is one
that cannot be pickled, such as a local function. All others are pickled.
"""

import io
import pickle
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any

import numpy as np
import torch
from speechbrain.utils.checkpoints import Checkpointer
from torch import Tensor

from robust_sb.compat.torch_internals import edits_of, wrapped_by
from robust_sb.core import snapshot
from robust_sb.core.snapshot import Route, held_by, reachable

_SAMPLED = 1 << 14
_MISSING = object()


class Changes:
    """Watches ``root`` and all that it holds from now on.

    ``covered`` are the tensors and optimisers whose state a checkpoint holds already.
    """

    def __init__(self, root: Any, covered: Collection[Any]) -> None:
        self.root, self.covered = root, {id(part): part for part in covered}
        self.parts = dict(reachable(root, self._inside))
        self.routes = {id(part): route for route, part in self.parts.items()}
        self.before = {route: self._mark(part) for route, part in self.parts.items()}
        self.random_state = snapshot.random_state()
        self.overwritten: list[tuple[Any, Any]] = []
        self.remade: dict[int, Any] = {}

    def begin_batches(self) -> None:
        """Note the objects that exist before an epoch's batches. A restart builds those again."""
        self.remade = {id(part): part for _, part in reachable(self.root, self._inside)}

    def dump(self, file: IO[bytes]) -> None:
        """Write the changes so far, and the state of the global random generators."""
        opaque, lost = {}, []
        for route, part in reachable(self.root, self._inside):
            if id(part) not in self.routes and not self._can_pickle(part):
                opaque[id(part)] = route, type(part).__name__
                if id(part) not in self.remade and not isinstance(part, Iterator):
                    lost.append(f"{_label(route)}, a {type(part).__name__}")
        edits = {route: self._edit(route) for route in self.parts}
        edits = {route: edit for route, edit in edits.items() if edit is not None}
        pickle.dump(lost, file)
        _Pickler(file, lambda key: self._reference(key) or opaque.get(key)).dump(
            (edits, snapshot.random_state())
        )

    def load(self, file: IO[bytes]) -> None:
        """Make the changes that ``dump`` wrote, in place of any that were made here."""
        if lost := pickle.load(file):
            raise pickle.PicklingError(f"training set {lost[0]}, which cannot be stored")
        edits, random_state = _Unpickler(file, self._find).load()
        self.revert()
        for route, edit in edits.items():
            part = self._find(route, None)
            if isinstance(part, dict):
                updates, removed = edit
                for key in removed:
                    part.pop(key, None)
                for key, value in updates.items():
                    if self._is_whole(value):
                        part[key] = value
            elif isinstance(part, Tensor | np.ndarray):
                self.overwritten.append((part, _values(part)))
                _set_values(part, edit)
            elif self._is_whole(edit):
                snapshot.refill(part, edit)
        snapshot.set_random_state(random_state)

    def revert(self) -> None:
        """Undo ``load``, and any other change to a container or a generator."""
        while self.overwritten:
            _set_values(*self.overwritten.pop())
        for route, part in self.parts.items():
            if self.before[route] is not None and not isinstance(part, Tensor | np.ndarray):
                snapshot.refill(part, self.before[route])
        snapshot.set_random_state(self.random_state)

    def _inside(self, part: object) -> dict[Any, Any]:
        if id(part) in self.covered:
            return {}
        if isinstance(part, Checkpointer):  # The rest describes a folder, which may have changed.
            return {"recoverables": part.recoverables}
        # A wrapper's own state, such as DDP's buckets, belongs to its process.
        return held_by(part) if (inner := wrapped_by(part)) is None else {"wrapped": inner}

    def _mark(self, part: object) -> Any:
        """A fingerprint that changes when ``part`` does, or ``None`` if it is immutable."""
        if type(part) is np.ndarray and part.dtype != object:
            return part.shape, zlib.crc32(part.flat[:: part.size // _SAMPLED + 1].tobytes())
        if not isinstance(part, Tensor):
            return snapshot.contents(part)
        if id(part) in self.covered or not snapshot.has_values(part):
            return (part.requires_grad,)
        # A batch norm, or an edit through `.data`, leaves torch's count of edits as it is.
        sample = part.detach().flatten()[:: part.numel() // _SAMPLED + 1].cpu()
        sample = sample.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return part.requires_grad, edits_of(part), zlib.crc32(sample.numpy().tobytes())

    def _edit(self, route: Route) -> Any:
        part, before = self.parts[route], self.before[route]
        if before is None:
            return None
        now = self._mark(part)
        if isinstance(part, Tensor | np.ndarray):
            return None if now == before else _values(part)
        if snapshot.is_same(now, before):
            return None
        if not isinstance(part, dict):
            return now
        updates = {
            key: value for key, value in now.items() if before.get(key, _MISSING) is not value
        }
        return updates, [key for key in before if key not in now]

    def _can_pickle(self, part: object) -> bool:
        """Whether ``part`` itself can be pickled. The objects inside it are tested separately."""
        held = {id(child) for child in self._inside(part).values()} - {id(part)}
        try:
            if not isinstance(part, (Tensor, *snapshot.CONTAINERS)):
                _Pickler(io.BytesIO(), lambda key: key in held or self._reference(key)).dump(part)
        except Exception:
            return False
        return True

    def _reference(self, key: int) -> tuple[Route, None] | None:
        return (self.routes[key], None) if key in self.routes else None

    def _find(self, route: Route, kind: str | None) -> Any:
        """The object that was at ``route`` at the start, or with a ``kind``, is there now."""
        if kind is None:
            if route not in self.parts:
                raise LookupError(f"the script no longer has {_label(route)}")
            return self.parts[route]
        part = self.root
        for key in route:
            part = self._inside(part).get(key)
        return part if type(part).__name__ == kind else _MISSING

    def _is_whole(self, value: object) -> bool:
        """Whether every object in ``value`` was found again. Else it is left out, as on stock."""
        inner = reachable(value, lambda part: {} if id(part) in self.routes else held_by(part))
        return all(part is not _MISSING for _, part in inner)


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], reference: Callable[[int], Any]) -> None:
        super().__init__(file)
        self.reference = reference

    def persistent_id(self, part: object) -> Any:
        # As text, or the route's own tuples would be looked up in their turn.
        reference = self.reference(id(part))
        return reference and pickle.dumps(reference).hex()


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], find: Callable[..., Any]) -> None:
        super().__init__(file)
        self.find = find

    def persistent_load(self, reference: str) -> Any:
        return self.find(*pickle.loads(bytes.fromhex(reference)))


def _values(part: Any) -> Any:
    if isinstance(part, np.ndarray):
        return part.copy()
    return part.detach().to("cpu", copy=True), part.requires_grad


def _set_values(part: Any, saved: Any) -> None:
    if isinstance(part, np.ndarray):
        part[...] = saved
    else:
        part.data.copy_(saved[0])
        part.requires_grad_(saved[1])


def _label(route: Route) -> str:
    names = (key[0] if isinstance(key, tuple) and key else key for key in route if key != "vars")
    return ".".join(map(str, names))
