"""Write a model's folder: the YAML, the weights, and the files and code that the YAML names."""

import hashlib
import inspect
import math
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.tag import Tag
from sentencepiece import SentencePieceProcessor
from speechbrain.dataio.encoder import CategoricalEncoder, CTCTextEncoder
from speechbrain.decoders.ctc import CTCBaseSearcher
from speechbrain.decoders.transducer import TransducerBeamSearcher
from speechbrain.utils.checkpoints import DEFAULT_SAVE_HOOKS, get_default_hook
from torch import nn

from robust_sb.check.hparams import Hparams, nodes_in, references_in, tag_of
from robust_sb.shipping.chain import Chain, ExportError, title_of
from robust_sb.shipping.layers import as_yaml, layer_for
from robust_sb.swap.conversion import FALLBACKS
from robust_sb.swap.plan import hparams_of
from robust_sb.swap.policy import Policy

HYPERPARAMS = "hyperparams.yaml"
_CONTAINER = "nnet.containers.LengthsCapableSequential"
_RECIPES_MODULES = "recipe_modules"  # The folder has a `modules` of its own.


def paths_of(brain: Any) -> dict[int, str]:
    """For the ID of each module that the YAML built, what follows ``!ref`` to name it."""
    values = dict(hparams_of(brain))
    if isinstance(values.get("modules"), dict):
        values |= {f"{_RECIPES_MODULES}[{key}]": part for key, part in values["modules"].items()}
    roots = {key: value for key, value in values.items() if isinstance(value, nn.Module)}
    paths: dict[int, str] = {}
    for key, module in roots.items():
        paths.setdefault(id(module), key)
    for key, module in roots.items():
        for name, part in module.named_modules() if "[" not in key else ():
            paths.setdefault(id(part), f"{key}.{name}")
    return paths


class Writer:
    """Writes what ``chains`` need of a Brain and of the YAML from which it was built."""

    def __init__(self, brain: Any, yaml: Hparams, policy: Policy | None, folder: Path) -> None:
        self.brain, self.yaml, self.folder, self.policy = brain, yaml, folder, policy or Policy()
        self.paths, self.values = paths_of(brain), dict(hparams_of(brain))
        if "modules" in yaml:
            yaml.tree[_RECIPES_MODULES] = yaml.tree.pop("modules")
        self.entries: dict[str, str] = {}  # The YAML of the keys that follow the recipe's.
        self.modules: dict[str, str] = {}
        self.loadables: list[str] = []
        self.saved: set[int] = set()
        if policy:
            policy.record(folder)

    def write(self, chains: list[Chain]) -> str:
        """Returns the name of the interface that loads the folder."""
        chain = chains[0]
        interface = self._classifier(chain) if chain.search is None else self._recogniser(chains)
        used = references_in("\n".join(self.modules.values()))
        self._copy_files(self.yaml.needs(used))
        keys = self._with_weights(self.yaml.needs(used))
        if others := [key for key in keys if key not in used and self._module(key)]:
            listed = ", ".join(f"!ref <{key}>" for key in others)
            self.modules["others"] = f"!new:torch.nn.ModuleList [[{listed}]]"
        loadables = _block({key: f"!ref <{key}>" for key in self.loadables}) or "{}"
        self.entries |= {
            "modules": _block(self.modules),
            "audio_normalizer": "!new:speechbrain.dataio.preprocess.AudioNormalizer"
            + _block({"sample_rate": chain.rate}),
            "pretrainer": "!new:speechbrain.utils.parameter_transfer.Pretrainer"
            + _block({"loadables": loadables}),
        }
        written = {"length_aware": False, "fallback": FALLBACKS[0]}
        written |= {key: self.values[key] for key in written if key in keys}
        wanted = {key: getattr(self.policy, key) for key in written}
        if changed := {key: v for key, v in wanted.items() if v not in (None, written[key])}:
            settings = _block({"model": "!ref <modules>", **changed})
            self.entries["policy"] = f"!apply:robust_sb.convert{settings}"
        code = self._with_code(keys)
        ours = "\n".join(
            f"{key}: {text}\n".replace(" \n", "\n") for key, text in self.entries.items()
        )
        recipes = self.yaml.text_of(key for key in keys if key not in self.entries)
        text = f"# For SpeechBrain's {interface}.\n{code}{recipes}\n{ours}"
        (self.folder / HYPERPARAMS).write_text(text, encoding="utf-8")
        return interface

    def _classifier(self, chain: Chain) -> str:
        """The last layer with weights classifies, and all before it makes the embedding."""
        targets = [link.event.target for link in chain.links]
        weighted = (i for i, t in enumerate(targets) if isinstance(t, nn.Module) and t.state_dict())
        split, width = max(weighted, default=0), chain.links[-1].y.size(-1)
        encoders = [e for e in chain.vocabularies if isinstance(e, CategoricalEncoder)]
        fitting = [e for e in encoders if len(e) == width] or [
            e for e in encoders if len(e) < width
        ]
        if len(fitting) > 1:
            raise ExportError(f"{len(fitting)} label encoders fit the {width} scores. Keep one.")
        self._encoder("label_encoder", CategoricalEncoder, _labels(fitting[0], width))
        self.modules = {
            "compute_features": "!new:torch.nn.Identity",
            "mean_var_norm": f"!new:speechbrain.{_CONTAINER} [!new:torch.nn.Identity []]",
            "embedding_model": self._container(chain, slice(split)),
            "classifier": "!new:torch.nn.Sequential"
            + _block(self._layers(chain, slice(split, None)).values()),
        }
        return "EncoderClassifier"

    def _recogniser(self, chains: list[Chain]) -> str:
        chain = chains[0]
        assert chain.search is not None
        searcher, home = (
            chain.search.target,
            "robust_sb" if self.policy.length_aware else "speechbrain",
        )
        self.modules["encoder"] = self._container(chain, slice(None))
        if isinstance(searcher, CTCBaseSearcher):
            self._tokenizer(chains, list(searcher.vocab_list))
            names = list(inspect.signature(CTCBaseSearcher).parameters)
            values = {n: getattr(searcher, n, None) for n in names if n != "vocab_list"}
            values["blank_skip_threshold"] = math.exp(
                searcher.blank_skip_threshold
            )  # Kept as a log.
            values |= {"length_aware": True} if self.policy.length_aware else {}
            options = {n: self._file(v) or as_yaml(v) for n, v in values.items() if v is not None}
            self.entries["test_beam_search"] = _block(options)
            self.entries["decoding_function"] = (
                f"!name:{home}.decoders.ctc.{type(searcher).__name__}"
            )
            return "EncoderASR"
        self._tokenizer(chains)
        if not isinstance(searcher, nn.Module):
            blank = _block({"blank_id": chain.search.kwargs["blank_id"]})
            self.entries["decoding_function"] = f"!name:{home}.decoders.ctc_greedy_decode{blank}"
            return "EncoderASR"
        if id(searcher) not in self.paths:
            raise ExportError(
                f"The script builds its {title_of(chain.search)}. Build it in the YAML."
            )
        self.modules["decoder"] = f"!ref <{self.paths[id(searcher)]}>"
        if isinstance(searcher, TransducerBeamSearcher):
            self.entries["transducer_beam_search"] = "True"
        return "EncoderDecoderASR"

    def _layers(self, chain: Chain, part: slice) -> dict[str, str]:
        layers: dict[str, str] = {}
        for link in chain.links[part]:
            name = self.paths.get(id(link.event.target), "")
            is_free = (
                name.isidentifier() and name not in layers and not hasattr(nn.ModuleDict, name)
            )
            layers[name if is_free else f"layer{len(layers)}"] = layer_for(link, self.paths)
        return layers

    def _container(self, chain: Chain, part: slice) -> str:
        """With a container of ours, SpeechBrain's own interfaces treat a batch as the test did."""
        first = {"length_aware": "carry"} if self.policy.length_aware else {}
        if samples := self.policy.min_samples(self.brain):
            first["silence"] = f"!new:robust_sb.PadWithSilence [{samples}]"
        layers = self._layers(chain, part) or {"layer0": "!new:torch.nn.Identity"}
        return (
            f"!new:{'robust_sb' if first else 'speechbrain'}.{_CONTAINER}{_block(first | layers)}"
        )

    def _tokenizer(self, chains: list[Chain], vocabulary: list[str] | None = None) -> None:
        """``vocabulary`` is a CTC searcher's, which the interface takes from the tokenizer."""
        found = chains[0].vocabularies
        for pieces in (each for each in found if isinstance(each, SentencePieceProcessor)):
            if vocabulary in (None, pieces.id_to_piece(list(range(pieces.vocab_size())))):
                (self.folder / "tokenizer.ckpt").write_bytes(pieces.serialized_model_proto())
                self.entries["tokenizer"] = "!new:sentencepiece.SentencePieceProcessor"
                self.loadables.append("tokenizer")
                return
        if vocabulary is not None:
            self._encoder("tokenizer", CTCTextEncoder, vocabulary)
        elif found:
            labels = _labels(found[0])
            options = {
                "labels": as_yaml(labels),
                "separator": as_yaml("" if " " in labels else " "),
            }
            self.entries["tokenizer"] = f"!new:robust_sb.Labels{_block(options)}"
        else:
            raise ExportError(
                "The recipe's tokenizer is neither SentencePiece nor a label encoder."
            )

    def _encoder(self, key: str, kind: Any, labels: list[Any]) -> None:
        encoder, path = kind(), f"{kind.__module__}.{kind.__name__}"
        encoder.update_from_iterable(labels)
        encoder.save(self.folder / f"{key}.ckpt")
        self.entries[key] = f"!new:{path}"
        self.entries[f"{key}_size"] = f"!apply:{path}.expect_len [!ref <{key}>, {len(labels)}]"
        self.loadables.append(key)

    def _module(self, key: str) -> nn.Module | None:
        if key == _RECIPES_MODULES:
            return None
        return value if isinstance(value := self.values.get(key), nn.Module) else None

    def _copy_files(self, keys: Iterable[str]) -> None:
        """Bring each pretrained encoder, and each file that an argument names, into the folder."""
        for key in keys:
            wrapper: Any = self._module(key)
            if hasattr(
                getattr(wrapper, "model", None), "save_pretrained"
            ) and ".huggingface" in self.yaml.tag(key):
                for part in wrapper.model, getattr(wrapper, "feature_extractor", None):
                    part and part.save_pretrained(self.folder / key)
                self.saved.update(map(id, wrapper.model.state_dict(keep_vars=True).values()))
                for name in {"source", "hub", "save_path"} & self.yaml.tree[key].keys():
                    self.yaml.tree[key][name] = YAML().load(_beside(key))
            for node in nodes_in(self.yaml.tree[key]):
                for name, value in node.items() if isinstance(node, dict) else ():
                    if name == "device" or (text := self._file(self.yaml.as_text(value))):
                        node[name] = "cpu" if name == "device" else YAML().load(text)

    def _file(self, value: Any) -> str | None:
        if not (isinstance(value, str) and Path(value).suffix and Path(value).is_file()):
            return None
        name = f"{len(list(self.folder.iterdir()))}_{Path(value).name}"
        shutil.copyfile(value, self.folder / name)
        return _beside(name)

    def _with_weights(self, needed: set[str]) -> list[str]:
        """Save the weights, under the checkpoints' keys where possible. Returns all needed keys."""
        modules = {key: module for key in self.yaml if (module := self._module(key))}
        used = {id(part) for key in needed & modules.keys() for part in modules[key].modules()}
        kept = list(self.brain.checkpointer.recoverables.values())
        whole = [k for k, m in modules.items() if m in kept and used & set(map(id, m.modules()))]
        for key in *whole, *(key for key in modules if key in needed and key not in whole):
            save = get_default_hook(modules[key], DEFAULT_SAVE_HOOKS)
            state = set(map(id, modules[key].state_dict(keep_vars=True).values()))
            if state - self.saved or save is not DEFAULT_SAVE_HOOKS[nn.Module]:
                save(modules[key], self.folder / f"{key}.ckpt")
                self.saved |= state
                self.loadables.append(key)
        keys = self.yaml.needs({*needed, *self.loadables} - self.entries.keys())
        return [key for key in self.yaml if key in keys]

    def _with_code(self, keys: list[str]) -> str:
        """Copy the recipe's own modules that these keys name. Returns the YAML that finds them."""
        for node in (node for key in keys for node in nodes_in(self.yaml.tree[key])):
            kind, _, path = tag_of(node).partition(":")
            if (home := path.partition(".")[0]) == "__main__":
                raise ExportError(f"{path} is defined in the script. Move it to a file of its own.")
            if (module := sys.modules.get(home)) and _is_the_recipes(module):
                # Under another name, since many recipes have a custom_model.py.
                digest = hashlib.sha256(Path(str(module.__file__)).read_bytes()).hexdigest()
                _copy_code(module, self.folder / "code", name := f"{home}_{digest[:8]}")
                node.yaml_set_ctag(Tag(suffix=f"{kind}:{name}{path.removeprefix(home)}"))
        has_code = (self.folder / "code").exists()
        return f"code: !apply:site.addsitedir [{_beside('code')}]\n" if has_code else ""


def _block(entries: Mapping[str, Any] | Iterable[str]) -> str:
    """The indented lines of a mapping or a list, whose values are YAML already."""
    if isinstance(entries, Mapping):
        lines = [f"{key}: {value}" for key, value in entries.items()]
    else:
        lines = [f"- {value}" for value in entries]
    return "".join("\n" + textwrap.indent(line, " " * 4) for line in lines)


def _beside(name: str) -> str:
    return f"!apply:robust_sb.beside [{as_yaml(name)}]"


def _labels(encoder: CategoricalEncoder, count: int = 0) -> list[Any]:
    """By index. An output that has no label gets its number."""
    return [encoder.ind2lab.get(i, f"<{i}>") for i in range(max(count, max(encoder.ind2lab) + 1))]


def _is_the_recipes(module: ModuleType) -> bool:
    """Whether it was found beside the script, and so is not installed."""
    file = Path(getattr(module, "__file__", None) or "/").resolve()
    folder = file.parent.parent if file.name == "__init__.py" else file.parent
    return folder in (Path(sys.path[0]).resolve(), Path.cwd()) and module.__name__ not in (
        "__main__",
        "robust_sb",
        "speechbrain",
    )


def _copy_code(module: ModuleType, folder: Path, name: str) -> None:
    """Copy a module or a package, and those of the recipe that it has imported."""
    file = Path(str(module.__file__))
    source = file.parent if file.name == "__init__.py" else file
    if (target := folder / f"{name}{source.suffix}").exists():
        return
    folder.mkdir(exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)
    for other in filter(None, map(inspect.getmodule, vars(module).values())):
        if other is not module and _is_the_recipes(other):
            _copy_code(other, folder, other.__name__)
