"""The guard fails for each name that it lists, and lists each private name that we use."""

import ast
import inspect
import re
import types
from pathlib import Path

import pytest
import speechbrain as sb
import torch
from speechbrain.augment.time_domain import AddReverb
from speechbrain.dataio.batch import PaddedBatch
from speechbrain.dataio.dataloader import LoopedLoader, SaveableDataLoader
from speechbrain.dataio.sampler import DynamicBatchSampler
from speechbrain.decoders import seq2seq
from speechbrain.decoders.ctc import CTCPrefixScore
from speechbrain.utils.checkpoints import Checkpointer

import robust_sb
from robust_sb.compat import upstream
from robust_sb.compat.upstream import RELIED_ON
from robust_sb.dataio import sampler
from robust_sb.decoders.scorer import CTCScorer
from robust_sb.decoders.seq2seq import S2SRNNBeamSearcher
from robust_sb.running.bad_audio import SkipBadAudioMixin
from robust_sb.running.resuming import ResumableMixin
from robust_sb.swap.registry import REGISTRY
from robust_sb.utils import checkpoints

PACKAGE = Path(robust_sb.__file__).parent
CPU = {"device": "cpu"}
UNCONVERTED = [sb.Brain, PaddedBatch, LoopedLoader, SaveableDataLoader, DynamicBatchSampler]
UNCONVERTED += [AddReverb, CTCPrefixScore, Checkpointer]
# Public in the standard library, despite their underscore.
STANDARD = {"_asdict", "_replace", "_make", "_fields", "_SubParsersAction", "_getframe"}


class Screened(SkipBadAudioMixin):
    pass


def stock_class(name):
    found = [stock for stock, robust in REGISTRY.items() if robust.__name__ == name]
    return (found or [stock for stock in UNCONVERTED if stock.__name__ == name])[0]


def check(stock, name):
    if stock_class(name) in REGISTRY:
        upstream.check_class(stock, REGISTRY[stock_class(name)])
    else:
        upstream.check_names(stock)


def renamed(stock, name):
    """What the guard would see of ``stock`` in a release that called ``name`` something else."""

    def new(old):
        return "renamed" if old == name else old

    def member(value):
        if not inspect.isfunction(value):
            return None
        code = inspect.unwrap(value).__code__
        code = code.replace(co_names=tuple(map(new, code.co_names)))
        return types.FunctionType(code, {}, closure=tuple(map(types.CellType, code.co_freevars)))

    twin = object
    for kind in reversed(stock.__mro__):
        if kind.__module__.startswith("speechbrain"):
            kept = {k: v for k, v in vars(kind).items() if k == "__init__" or k[:2] != "__"}
            twin = type(kind.__name__, (twin,), {new(k): member(v) for k, v in kept.items()})
    return twin


@pytest.fixture(autouse=True)
def unchecked():
    upstream.check_class.cache_clear()


@pytest.mark.parametrize("name", RELIED_ON)
def test_the_guard_passes_stock_and_fails_without_any_one_listed_name(name):
    stock = stock_class(name)
    check(stock, name)
    check(renamed(stock, "nothing"), name)
    for part in RELIED_ON[name].split():
        with pytest.raises(RuntimeError, match=f"no longer has {part}\\. robust_sb supports"):
            check(renamed(stock, part), name)


def rnn_searcher(kind):
    parts = {"embedding": None, "decoder": None, "linear": None}
    ratios = {"min_decode_ratio": 0, "max_decode_ratio": 1}
    return kind(**parts, **ratios, bos_index=1, eos_index=2, beam_size=2)


@pytest.mark.parametrize(
    "build",
    [
        lambda: rnn_searcher(S2SRNNBeamSearcher),
        lambda: robust_sb.convert(rnn_searcher(seq2seq.S2SRNNBeamSearcher)),
    ],
    ids=["built", "converted"],
)
@pytest.mark.parametrize("change", ["removed", "no longer called"])
def test_a_searcher_is_refused_if_a_step_that_we_override_is_gone(monkeypatch, build, change):
    if change == "removed":
        monkeypatch.delattr(seq2seq.S2SBeamSearcher, "_set_eos_minus_inf_step")
    else:
        monkeypatch.setattr(seq2seq.S2SBeamSearcher, "search_step", lambda self: None)
    with pytest.raises(RuntimeError, match="no longer has _set_eos_minus_inf_step"):
        build()


def test_a_checkpointer_is_refused_if_it_could_not_hide_damaged_folders(monkeypatch, tmp_path):
    monkeypatch.delattr(Checkpointer, "_list_checkpoint_dirs")
    with pytest.raises(RuntimeError, match="Checkpointer no longer has _list_checkpoint_dirs"):
        checkpoints.Checkpointer(tmp_path)
    with pytest.raises(RuntimeError, match="Checkpointer no longer has _list_checkpoint_dirs"):
        ResumableMixin({}, run_opts=CPU, checkpointer=Checkpointer(tmp_path))


@pytest.mark.parametrize(
    ("stock", "name", "use"),
    [
        (sb.Brain, "_fit_valid", lambda: Screened({}, run_opts=CPU).evaluate([])),
        (PaddedBatch, "__init__", lambda: Screened({}, run_opts=CPU).evaluate([])),
        (DynamicBatchSampler, "_generate_batches", lambda: sampler.DynamicBatchSampler([], 1)),
        (CTCPrefixScore, "forward_step", lambda: CTCScorer(None, 0, 1)),
    ],
)
def test_a_class_that_is_not_converted_is_checked_where_it_is_used(monkeypatch, stock, name, use):
    monkeypatch.delattr(stock, name)
    with pytest.raises(RuntimeError, match=f"{stock.__name__} no longer has"):
        use()


def test_a_layer_with_no_entry_passes():
    class Plain(torch.nn.Module):
        def forward(self, x):
            return x

    upstream.check_class(Plain, type("Plain", (Plain,), {}))


def private_names(tree):
    """Each private name that is reached as an attribute or imported, and whether it is defined."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_own = getattr(node.value, "id", "") in ("self", "cls")
            found = [(node.attr, is_own and isinstance(node.ctx, ast.Store))]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found = [(node.name, True)]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found = [(node.id, True)]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            found = [(part, False) for path in paths for part in path.split(".")]
        elif isinstance(node, ast.Call) and re.fullmatch("...attr", getattr(node.func, "id", "")):
            found = [(str(getattr(node.args[1], "value", "")), False)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "object.__setattr__":
            found = [(str(getattr(node.args[1], "value", "")), True)]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("Proxy", "BrainHooks"):
            found = [(keyword.arg or "", False) for keyword in node.keywords]
        else:
            continue
        yield from (item for item in found if re.match("_[A-Za-z]", item[0]))


def unlisted_in_subclasses(classes, trees):
    """Stock's private names that a subclass of ours uses or overrides, and its entry lacks."""
    unlisted = set()
    for cls in classes:
        stock = next(k for k in cls.__mro__ if k.__module__.startswith("speechbrain."))
        ours = [trees.get((kind.__module__, kind.__name__)) for kind in cls.__mro__]
        used = {name for tree in filter(None, ours) for name, _ in private_names(tree)}
        entries = (RELIED_ON.get(kind.__name__, "") for kind in (cls, stock))
        theirs = upstream.names_in(stock) - set(" ".join(entries).split())
        unlisted |= {f"{stock.__name__}.{name}" for name in used & theirs}
    return unlisted


def unlisted_elsewhere(modules):
    """Private names that we use and never define, unless the table or torch_internals has them."""
    found = {path: list(private_names(tree)) for path, tree in modules.items()}
    known = STANDARD | set(" ".join(RELIED_ON.values()).split())
    known |= {name for names in found.values() for name, is_defined in names if is_defined}
    found.pop("robust_sb.compat.torch_internals", None)
    found.pop("robust_sb.integrations.huggingface.internals", None)
    return {f"{path}: {n}" for path, names in found.items() for n, _ in names if n not in known}


def subclasses(kind):
    return {kind}.union(*map(subclasses, type.__subclasses__(kind)))


def unlisted():
    modules = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): ast.parse(file.read_bytes())
        for file in PACKAGE.rglob("*.py")
    }
    trees = {
        (path, node.name): node
        for path, tree in modules.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    }
    ours = {
        cls
        for stock in (*REGISTRY, *UNCONVERTED)
        for cls in subclasses(stock)
        if (cls.__module__, cls.__name__) in trees and "torchaudio" not in stock.__module__
    }
    return unlisted_in_subclasses(ours, trees) | unlisted_elsewhere(modules)


def test_every_private_name_that_we_use_is_listed():
    assert unlisted() == set(), "SpeechBrain's go in upstream.py, and torch's in torch_internals.py"


def test_a_private_name_that_is_not_listed_is_found(monkeypatch):
    expected = {
        "Checkpointer": "Checkpointer._list_checkpoint_dirs",  # Overridden.
        "Brain": "robust_sb.running.resuming: _fit_valid",  # Surrounded by a layer.
        "StatisticsPooling": "StatisticsPooling._get_gauss_noise",  # Called.
        "S2SRNNBeamSearcher": "S2SRNNBeamSearcher._check_eos_threshold",  # In a base of ours.
        "PaddedBatch": "robust_sb.running.bad_audio: _PaddedBatch__keys",  # From outside the class.
    }
    for name in expected:
        monkeypatch.delitem(RELIED_ON, name)
    assert set(expected.values()) <= unlisted()
