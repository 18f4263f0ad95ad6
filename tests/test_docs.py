"""The manual's examples run, and its tables are true."""

import inspect
import os
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hyperpyyaml import load_hyperpyyaml

import robust_sb
from robust_sb import convert
from robust_sb.swap.registry import REGISTRY
from robust_sb.testing import assert_batch_invariant
from tests.zoo import DOCUMENTED, FOREIGN, enliven

ROOT = Path(__file__).parents[1]
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted((ROOT / "docs").glob("*.md")),
    ROOT / "benchmarks" / "README.md",
]
BLOCK = re.compile(r"(?:<!-- tested in (\S+) -->\n)?```(python|yaml)\n(.*?)```", re.DOTALL)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def examples_unregistered():
    """Only their classes: ours enter once, at an import that an example may be first to cause."""
    yield
    for stock, robust in list(REGISTRY.items()):
        if robust.__module__ == "example":
            del REGISTRY[stock]


@every_page
def test_examples_run_in_order(page, tmp_path, monkeypatch, examples_unregistered):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for elsewhere, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if elsewhere:
            assert page.name in (ROOT / elsewhere).read_text(encoding="utf-8")
        elif language == "yaml":
            namespace["hparams"] = load_hyperpyyaml(code)
        else:
            exec(compile(code, page.name, "exec"), namespace)


@every_page
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def table_rows(name):
    lines = (ROOT / "docs" / name).read_text(encoding="utf-8").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:3] == "| `"]


MODEL_ROWS = {row[0].strip("`"): row[2:] for row in table_rows("models.md") if len(row) == 5}


def test_the_model_table_has_a_row_for_each_documented_case():
    assert list(MODEL_ROWS) == list(DOCUMENTED)


def runs(case, model, size):
    try:
        return bool(case.run(model, case.input(2, size), None).isfinite().all())
    except RuntimeError:
        return False


def how_an_exact_batch_runs(case, model, caplog):
    x, lengths = case.input(2, case.sizes[0]), torch.tensor([1.0, 0.6])
    caplog.clear()
    assert_batch_invariant(model, x, lengths, run=case.run, time_dim=case.time_dim, fill=0.0)
    return "row by row" if "row by row" in caplog.text else "batched"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODEL_ROWS)
def test_the_model_table_is_what_the_models_do(name, caplog):
    stock_minimum, our_minimum, way = MODEL_ROWS[name]
    case = DOCUMENTED[name]
    models = case.pair(length_aware=True)
    for model, stated in zip(models, (stock_minimum, our_minimum), strict=True):
        measured = next(size for size in range(1, 100) if runs(case, model, size))
        assert measured == int(stated.split()[0])
    assert way == how_an_exact_batch_runs(case, models[1], caplog)


@pytest.mark.parametrize("name", FOREIGN)
def test_the_table_of_models_with_no_class_of_ours_is_what_they_do(name, caplog):
    ways = {row[0].strip("`"): row[2] for row in table_rows("models.md") if len(row) == 3}
    case = FOREIGN[name]
    model = convert(enliven(case.build("speechbrain")).eval(), length_aware=True)
    assert ways[name] == how_an_exact_batch_runs(case, model, caplog)


def names_on_the_api_page(text):
    """Each name of each table, as the object that should have it and its path from there."""
    for cells in (line.split("|")[1:3] for line in text.splitlines() if line.startswith("| `")):
        first, second = (re.findall(r"`([\w.]+)(\([^`]*\))?`", cell) for cell in cells)
        if len(first) == 1 and not first[0][1] and re.fullmatch(r"( `\w+`,?)+ ", cells[1]):
            yield from ((robust_sb, f"{first[0][0]}.{name}", "") for name, _ in second)
        else:
            is_method = text.index(cells[0]) > text.index("| Method |")
            yield from ((robust_sb.Conv1d if is_method else robust_sb, *name) for name in first)


def wrong_names(text):
    wrong = []
    for owner, path, call in names_on_the_api_page(text):
        found = (
            pydoc.locate(f"robust_sb.{path}") if owner is robust_sb else getattr(owner, path, None)
        )
        arguments = set(re.findall(r"(?:\(|, )(\w+)", call))
        if found is None or (call and arguments - inspect.signature(found).parameters.keys()):
            wrong.append(path)
    return wrong


API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


def test_the_api_page_lists_only_names_and_arguments_that_exist():
    assert wrong_names(API) == []


@pytest.mark.parametrize(
    "name",
    [
        "SincConv",
        "nnet.hypermixing",
        "Warping",
        "lengths_of",
        "Shard",
        "output_frames",
        "min_samples",
    ],
)
def test_a_wrong_name_in_any_of_its_tables_is_found(name):
    assert wrong_names(API.replace(name, f"{name}x"))


@pytest.mark.slow
def test_the_tutorial_s_commands_print_what_it_shows(tmp_path):
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    steps = re.findall(r"```sh\n(.*?)\n```.*?```text\n(.*?)\n```", page, re.DOTALL)
    assert len(steps) == page.count("```sh") == 5
    for command, shown in steps:
        program, *words = command.split()
        words += ["--number_of_epochs=1"] * command.endswith(".yaml")
        start = [sys.executable, *["-m", "robust_sb"] * (program == "robust-sb")]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run([*start, *words], cwd=tmp_path, env=environment, capture_output=True)
        assert shown in (done.stdout + done.stderr).decode()
        assert (done.returncode == 0) == (program == "robust-sb")
