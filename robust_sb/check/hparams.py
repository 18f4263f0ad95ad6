"""Read a HyperPyYAML file, and build only the keys that are asked for."""

import io
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hyperpyyaml import load_hyperpyyaml
from hyperpyyaml.core import recursive_update
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedBase, CommentedMap

from robust_sb.check.report import CheckError, ModelError
from robust_sb.core.context import patched
from robust_sb.core.diagnosis import describe
from robust_sb.swap.registry import PRETRAINED
from robust_sb.utils.hparams import resolve_extends

_REFERENCE = re.compile(r"<([^>\[.]*)[^>]*>")
_BUILDS = ("!new:", "!apply:", "!applyref:", "!include:")
_PLACEHOLDERS = {"!PLACEHOLDER", "PLACEHOLDER"}  # One recipe writes !<PLACEHOLDER>.
_CONVERT = ["!apply:robust_sb.convert", "!apply:robust_sb.swap.conversion.convert"]
DOWNLOADS = re.compile(
    r"huggingface|transformers\.|fairseq|from_hparams|from_pretrained|Pretrainer|fetch|torch\.hub"
)


class Hparams:
    """A recipe's YAML with its overrides applied. Nothing in it has run yet."""

    def __init__(self, path: str, overrides: str = "") -> None:
        try:
            self.path, overrides = resolve_extends(path, overrides)
            self.text = Path(self.path).read_text(encoding="utf-8-sig")
            self.tree = YAML().load(self.text)
            changes = YAML().load(overrides) or {}
        except Exception as error:
            raise CheckError(f"Cannot read {path} and its overrides. {describe(error)}") from error
        if not isinstance(self.tree, dict):
            raise CheckError(f"{path} is not a HyperPyYAML file: it has no keys.")
        if not isinstance(changes, dict):
            raise CheckError(f"Overrides take the form --key value, not {overrides!r}.")
        for key in changes.keys() - self.tree.keys():
            raise CheckError(f"--{key} is neither an option nor a key of {path}.")
        self.overridden = set(changes)
        recursive_update(self.tree, changes)

    def __contains__(self, key: str) -> bool:
        return key in self.tree

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.tree if isinstance(key, str))

    def classes(self, key: str, kinds: tuple[str, ...] = (*_BUILDS, "!name:")) -> list[str]:
        """What the key's own value names, at any depth: class and function paths, and files."""
        tags = [tag_of(node) for node in nodes_in(self.tree[key])]
        built = [tag for tag in tags if tag.startswith(kinds) and tag not in _CONVERT]
        return [tag.partition(":")[2] for tag in built]

    def downloads(self, key: str) -> str | None:
        """The class in the key's own value that would download a model, if there is one."""
        if self.is_on_disk(key):
            return None
        return next(filter(DOWNLOADS.search, self.classes(key, _BUILDS)), None)

    def is_on_disk(self, key: str) -> bool:
        """Whether the key is a pretrained encoder whose weights are in a folder or in its cache."""
        path, _, name = self.tag(key).rpartition(".")
        if not (path.startswith("!new:") and ".huggingface" in path and name in PRETRAINED):
            return False
        source = self._argument(key, "source") or self._argument(key, "hub")
        cache = Path(self._argument(key, "save_path"), f"models--{source.replace('/', '--')}")
        folders = [Path(source), *cache.glob("snapshots/*")] if source else []
        files = (file for folder in folders for file in folder.glob("*"))
        return any(file.suffix in (".safetensors", ".bin", ".ckpt") for file in files)

    def tag(self, key: str) -> str:
        """The tag on the key's own value, such as ``!new:torch.nn.ReLU``, or an empty string."""
        return tag_of(self.tree[key])

    def line(self, key: str) -> int:
        """The index of the line on which the key is defined."""
        return self.tree.lc.key(key)[0]

    def text_of(self, keys: Iterable[str]) -> str:
        """The YAML of these keys, without the comments, which may belong to other keys."""
        tree = {key: self.tree[key] for key in keys}
        for node in nodes_in(tree):
            if isinstance(node, CommentedBase):
                node.ca.items.clear()
                node.ca.comment = None
        YAML().dump(tree, stream := io.StringIO())
        return stream.getvalue()

    def as_text(self, node: Any) -> str:
        """A node's text with its references filled in, or an empty string if it is no text."""
        if tag_of(node) != "!ref":
            return node if isinstance(node, str) else ""
        return _REFERENCE.sub(lambda match: str(self.value(match[1])), str(node.value))

    def needs(self, keys: Iterable[str]) -> set[str]:
        """These keys and all those that they refer to, directly or not."""
        found: set[str] = set()
        todo = list(keys)
        # The copy of a YAML in a run's folder has aliases in place of references.
        anchors = {
            id(node): key for key, node in self.tree.items() if isinstance(node, dict | list)
        }
        while todo:
            if (key := todo.pop()) in self.tree and key not in found:
                found.add(key)
                for node in nodes_in(self.tree[key]):
                    if tag_of(node) in ("!ref", "!copy"):
                        todo += references_in(str(node.value))
                    todo += [anchors[id(node)]] if id(node) in anchors else []
        return found

    def is_object(self, key: str) -> bool:
        """Whether loading the key would run code."""
        return any(tag.startswith(_BUILDS) for _, tag in self._tags(self.needs([key])))

    def value(self, key: str) -> Any:
        """A plain setting, or None if it is absent, an object or still a placeholder."""
        if key not in self or self.is_object(key) or self.placeholders(key):
            return None
        return self.build([key])[key]

    def placeholders(self, key: str) -> set[str]:
        """The keys that this one needs, and that still have to be filled in."""
        return {name for name, tag in self._tags(self.needs([key])) if tag in _PLACEHOLDERS}

    def build(self, keys: list[str]) -> dict[str, Any]:
        """Build these keys and what they refer to, with any ``robust_sb.convert`` of them."""
        needed = self.needs(keys)
        tree = CommentedMap((key, node) for key, node in self.tree.items() if key in needed)
        # A conversion of `modules` would pull in every model there, so it is done here instead.
        for key in self.tree:
            if self.tag(key) in _CONVERT and key not in needed:
                targets = [name for name in self.needs([key]) & needed if self.is_object(name)]
                if targets:
                    tree[key] = YAML().load(f"{_CONVERT[0]} [[]]")
                    tree[key][0] += [YAML().load(f"!ref <{name}>") for name in targets]
        for key in sorted(needed):
            if name := self.downloads(key):
                raise ModelError(f"{key} ({name}) would download a model, so it is not built.")
        for key, tag in self._tags(needed):
            if tag in _PLACEHOLDERS:
                raise ModelError(f"{key} is a !PLACEHOLDER that the model needs. Pass --{key}.")
        stream = io.StringIO()
        stream.name = self.path  # For !include:, which is relative to the file.
        try:
            YAML().dump(tree, stream)
            stream.seek(0)
            # A recipe's own modules lie beside its YAML, or beside the script in the folder above.
            folder = Path(self.path).resolve().parent
            with patched(sys, path=[*sys.path, str(folder), str(folder.parent), ""]):
                return load_hyperpyyaml(stream)
        except Exception as error:
            names = ", ".join(keys)
            raise ModelError(f"Cannot build {names} of {self.path}. {describe(error)}") from error

    def _argument(self, key: str, name: str) -> str:
        """The text of a keyword argument of the key's object, or an empty string."""
        return self.as_text(self.tree[key].get(name)) if isinstance(self.tree[key], dict) else ""

    def _tags(self, keys: set[str]) -> Iterator[tuple[str, str]]:
        return ((key, tag_of(node)) for key in sorted(keys) for node in nodes_in(self.tree[key]))


def references_in(text: str) -> list[str]:
    return _REFERENCE.findall(text)


def tag_of(node: Any) -> str:
    return str(getattr(getattr(node, "tag", None), "value", None) or "")


def nodes_in(node: Any) -> Iterator[Any]:
    yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from nodes_in(child)
