"""A YAML file that holds only what it changes in another."""

import io
from pathlib import Path
from typing import Any

from hyperpyyaml import load_hyperpyyaml
from hyperpyyaml.core import recursive_update
from ruamel.yaml import YAML, CommentedMap

KEY = "extends"


def resolve_extends(path: str, overrides: str = "") -> tuple[str, str]:
    """The file and the overrides to give ``load_hyperpyyaml`` for a file that may extend another.

    A file with a line such as ``extends: demo.yaml`` is a set of overrides for that one, whose path
    counts from its own folder. ``overrides``, from a command line, win over both. An override
    changes an object's arguments, so one that names another class for it raises ``ValueError``.

    Example
    -------
    >>> folder = getfixture("tmp_path")
    >>> _ = (folder / "base.yaml").write_text("{width: 64, depth: 2, lr: 1}")
    >>> _ = (folder / "wide.yaml").write_text("{extends: base.yaml, width: 512, lr: 2}")
    >>> path, overrides = resolve_extends(str(folder / "wide.yaml"), "lr: 3")
    >>> load_hyperpyyaml(Path(path).read_text(), overrides)
    {'width': 512, 'depth': 2, 'lr': 3}
    """
    # Its first load teaches ruamel to read "(3, 3)" as a tuple. A tree that was read before that
    # would have its tuples written back as quoted text.
    load_hyperpyyaml("{}")
    yaml, seen = YAML(), []
    while isinstance(tree := yaml.load(Path(path).read_bytes()), dict) and KEY in tree:
        seen.append(Path(path).resolve())
        base = Path(path).parent / str(tree.pop(KEY))
        if not base.is_file() or base.resolve() in seen:
            fault = "which leads back to it" if base.is_file() else "which does not exist"
            raise ValueError(
                f"{path} extends {base}, {fault}. Name a whole YAML file there, by a path from "
                "this one's folder."
            )
        recursive_update(tree, yaml.load(overrides) or {})
        yaml.dump(tree, text := io.StringIO())
        path, overrides = str(base), text.getvalue()
    for file in seen:
        _check_classes(yaml.load(file.read_bytes()), tree, file, path)
    return path, overrides


def _check_classes(own: Any, base: Any, file: Path, base_file: str) -> None:
    """HyperPyYAML merges two mappings under the base's tag, and drops the other in silence."""
    if not (isinstance(own, CommentedMap) and isinstance(base, CommentedMap)):
        return
    if own.tag.value not in (None, base.tag.value):
        raise ValueError(
            f"{file} has {own.tag.value} where {base_file} has {base.tag.value or 'no class'}, but "
            "it can change only the arguments. Change the class in a copy of that file."
        )
    for key, value in own.items():
        _check_classes(value, base.get(key), file, base_file)
