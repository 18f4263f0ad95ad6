"""Write a model's folder: the YAML, the weights, and the files and code that the YAML names."""

import hashlib
import inspect
import shutil
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.tag import Tag
from speechbrain import Brain
from speechbrain.utils.checkpoints import DEFAULT_SAVE_HOOKS, get_default_hook
from torch import nn

from robust_sb.check.hparams import Hparams, nodes_in, references_in, tag_of
from robust_sb.shipping.chain import ExportError
from robust_sb.shipping.interface import Plan
from robust_sb.swap.conversion import FALLBACKS
from robust_sb.swap.plan import hparams_of
from robust_sb.swap.policy import Policy

HYPERPARAMS = "hyperparams.yaml"


class Recipe:
    """A recipe's YAML, and the modules that were built from it. It can be written once."""

    def __init__(self, brain: Brain, yaml: Hparams) -> None:
        self.yaml, values = yaml, dict(hparams_of(brain))
        self.kept = list(brain.checkpointer.recoverables.values())
        # The folder has a `modules` of its own, so what the recipe builds in there gets a key.
        inline = yaml.tree.pop("modules", None)
        for name, node in inline.items() if isinstance(inline, dict) else ():
            if tag_of(node).startswith("!new:") and name in values["modules"]:
                yaml.tree[f"{name}_module"], values[f"{name}_module"] = (
                    node,
                    values["modules"][name],
                )
        self.modules = {key: values[key] for key in yaml if isinstance(values.get(key), nn.Module)}
        inner = (
            (f"{k}.{n}", part) for k, m in self.modules.items() for n, part in m.named_modules()
        )
        self.paths = {id(part): path for path, part in reversed([*self.modules.items(), *inner])}
        self._saved: set[int] = set()

    def write(self, plan: Plan, rate: int, policy: Policy, folder: Path) -> None:
        yaml, entries = self.yaml, dict(plan.entries)
        used = [*references_in(_text(entries)), *["sample_rate"] * bool(policy.silence)]
        for key in yaml.needs(used) & self.modules.keys():
            self._save_if_pretrained(key, folder)
        loadables = self._save_weights(yaml.needs(used), folder)
        keys = [
            key for key in yaml if key in yaml.needs([*used, *loadables]) - plan.vocabulary.keys()
        ]
        if others := [f"!ref <{key}>" for key in keys if key in self.modules and key not in used]:
            entries["modules"]["others"] = (
                "!new:torch.nn.ModuleList",
                [others],
            )  # For .to and .eval.
        for key, vocabulary in plan.vocabulary.items():
            entries |= _save_vocabulary(key, vocabulary, folder / f"{key}.ckpt")
        loaded = {key: f"!ref <{key}>" for key in (*loadables, *plan.vocabulary)}
        entries["pretrainer"] = (
            "!new:speechbrain.utils.parameter_transfer.Pretrainer",
            {"loadables": loaded},
        )
        entries["audio_normalizer"] = f"!new:speechbrain.dataio.preprocess.AudioNormalizer [{rate}]"
        written = {"length_aware": False, "fallback": FALLBACKS[0]}
        written |= {key: yaml.value(key) for key in written if key in keys}
        wanted = {key: getattr(policy, key) for key in written}
        if changed := {key: v for key, v in wanted.items() if v not in (None, written[key])}:
            entries["policy"] = "!apply:robust_sb.convert", {"model": "!ref <modules>", **changed}
        ours = YAML().load(_text(entries))
        for node in nodes_in([ours, *(yaml.tree[key] for key in keys)]):
            self._copy_files(node, folder)
            _copy_code(node, folder / "code")
        head = f"# For SpeechBrain's {plan.interface}.\n"
        head += f"code: !apply:site.addsitedir [{_beside('code')}]\n" * (folder / "code").exists()
        yaml.tree.update(ours)
        text = yaml.text_of([*(key for key in keys if key not in ours), *ours])
        (folder / HYPERPARAMS).write_text(head + text, encoding="utf-8")

    def _save_if_pretrained(self, key: str, folder: Path) -> None:
        """A wrapper of transformers is built from a folder, which holds the trained weights."""
        wrapper: Any = self.modules[key]
        if ".huggingface" in (tag := self.yaml.tag(key)):
            # SpeechBrain 1.0.0, which has the wrappers among its lobes, reads only .bin files.
            options = {"safe_serialization": False} if ".lobes." in tag else {}
            for part in filter(None, (wrapper.model, getattr(wrapper, "feature_extractor", None))):
                part.save_pretrained(folder / key, **options)
            self._saved.update(map(id, wrapper.model.state_dict(keep_vars=True).values()))
            for name in {"source", "hub", "save_path"} & self.yaml.tree[key].keys():
                self.yaml.tree[key][name] = YAML().load(_beside(key))

    def _save_weights(self, needed: set[str], folder: Path) -> list[str]:
        """Save each weight once, under the checkpoints' keys where that is possible."""
        modules, saved = self.modules, []
        used = {part for key in needed & modules.keys() for part in modules[key].modules()}
        whole = [k for k, m in modules.items() if m in self.kept and used & set(m.modules())]
        for key in *whole, *(key for key in modules if key in needed and key not in whole):
            save = get_default_hook(modules[key], DEFAULT_SAVE_HOOKS)
            state = set(map(id, modules[key].state_dict(keep_vars=True).values()))
            if state - self._saved or save is not DEFAULT_SAVE_HOOKS[nn.Module]:
                save(modules[key], folder / f"{key}.ckpt")
                self._saved |= state
                saved.append(key)
        return saved

    def _copy_files(self, node: Any, folder: Path) -> None:
        """Bring in each file that an argument names, such as an n-gram model."""
        for name, value in node.items() if isinstance(node, dict) else ():
            if name == "device":
                node[name] = "cpu"  # The interface moves its modules.
            elif (file := Path(self.yaml.as_text(value))).suffix and file.is_file():
                copy = f"{len(list(folder.iterdir()))}_{file.name}"
                shutil.copyfile(file, folder / copy)
                node[name] = YAML().load(_beside(copy))


def _text(entry: Any) -> str:
    """The YAML of an entry, as ``interface.py`` describes it."""
    if isinstance(entry, tuple):
        return f"{entry[0]}{_text(entry[1])}"
    lines: Iterable[str]
    if isinstance(entry, dict) and entry:
        lines = (f"{key}: {_text(value)}" for key, value in entry.items())
    elif isinstance(entry, list):
        lines = (f"- {_text(value)}" for value in entry)
    else:
        return str(entry)
    return "".join("\n" + textwrap.indent(line, "  ") for line in lines)


def _beside(name: str) -> str:
    return f"!apply:robust_sb.beside [{name!r}]"


def _save_vocabulary(key: str, vocabulary: Any, file: Path) -> dict[str, str]:
    path = f"{type(vocabulary).__module__}.{type(vocabulary).__name__}"
    if hasattr(vocabulary, "serialized_model_proto"):
        file.write_bytes(vocabulary.serialized_model_proto())
        return {key: "!new:sentencepiece.SentencePieceProcessor"}
    vocabulary.save(file)
    size = f"!apply:{path}.expect_len [!ref <{key}>, {len(vocabulary)}]"
    return {key: f"!new:{path}", f"{key}_size": size}


def _copy_code(node: Any, folder: Path) -> None:
    """Bring in the module that a tag names, unless it is installed, with those that it imports."""
    kind, _, path = tag_of(node).partition(":")
    if (home := path.partition(".")[0]) == "__main__":
        raise ExportError(f"{path} is defined in the script. Move it to a file of its own.")
    if source := _source_of(home):
        # A file gets another name, since many recipes have a custom_model.py.
        digest = (
            "" if source.is_dir() else f"_{hashlib.sha256(source.read_bytes()).hexdigest()[:8]}"
        )
        node.yaml_set_ctag(Tag(suffix=f"{kind}:{home}{digest}{path.removeprefix(home)}"))
        _copy_module(home, folder / f"{home}{digest}")


def _copy_module(name: str, target: Path) -> None:
    if (source := _source_of(name)) and not (target := target.with_suffix(source.suffix)).exists():
        target.parent.mkdir(exist_ok=True)
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)
        for module in [m for key, m in sys.modules.items() if key.partition(".")[0] == name]:
            for other in filter(None, map(inspect.getmodule, list(vars(module).values()))):
                if (home := other.__name__.partition(".")[0]) != name:
                    _copy_module(home, target.with_name(home))


def _source_of(name: str) -> Path | None:
    """The file or the package of a module that has been imported and is not installed."""
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "site-packages")
    if name in ("__main__", "robust_sb", "speechbrain") or name in sys.stdlib_module_names:
        return None
    if {"site-packages", "dist-packages"} & set(file.parts):
        return None
    return file.parent if file.name == "__init__.py" else file
