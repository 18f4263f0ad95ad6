"""The manual's examples run, and its tables are true."""

import importlib
import re
from pathlib import Path

import pytest
import torch
from hyperpyyaml import load_hyperpyyaml

from robust_sb import convert
from robust_sb.swap.registry import REGISTRY
from robust_sb.testing import assert_batch_invariant
from tests.zoo import DOCUMENTED, FOREIGN, enliven

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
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


def test_the_api_page_lists_only_names_that_exist():
    listed = [
        (importlib.import_module("robust_sb." + row[0].strip("`")), name)
        for row in table_rows("api.md")
        if "(" not in row[0] and row[1].startswith("`")
        for name in re.findall(r"`(\w+)`", row[1])
    ]
    assert listed
    assert [name for module, name in listed if not hasattr(module, name)] == []
