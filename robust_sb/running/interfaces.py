"""Convert each ``Pretrained`` interface that a script builds, as soon as it is built."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

from speechbrain.inference.interfaces import Pretrained


@contextmanager
def seeing_interfaces(on_built: Callable[[Any], None]) -> Iterator[None]:
    """Within this, ``on_built`` gets each interface once its last constructor has returned."""
    patches, building = ExitStack(), set()

    def watch(kind: type) -> None:
        if (build := vars(kind).get("__init__")) is None:
            return

        @wraps(build)
        def build_and_tell(interface: Any, *args: Any, **kwargs: Any) -> None:
            if id(interface) in building:
                return build(interface, *args, **kwargs)
            building.add(id(interface))
            try:
                build(interface, *args, **kwargs)
            finally:
                building.remove(id(interface))
            return on_built(interface)

        patches.enter_context(patch.object(kind, "__init__", build_and_tell))

    def watch_a_new_class(kind: type, **kwargs: Any) -> None:
        super(Pretrained, kind).__init_subclass__(**kwargs)  # type: ignore[misc]
        watch(kind)

    with patches:
        for kind in set(_lineage(Pretrained)):
            watch(kind)
        hook: Any = classmethod(watch_a_new_class)
        patches.enter_context(patch.object(Pretrained, "__init_subclass__", hook))
        yield


def _lineage(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _lineage(child)
