"""What the package says about itself."""

import ast
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import robust_sb
from robust_sb import cli

ROOT = Path(__file__).parents[1]


def test_the_command_and_the_changelog_have_the_packages_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"robust-sb {robust_sb.__version__}\n"
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.search(r"^## (?!Unreleased)(.*)", changelog, re.MULTILINE)[1] == robust_sb.__version__


def test_each_library_that_we_import_is_declared():
    imported = set()
    for file in (ROOT / "robust_sb").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    text = (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition("\ntest = ")[0]
    declared, providers = set(re.findall(r'"([\w.-]+)', text)), packages_distributions()
    libraries = imported - sys.stdlib_module_names - {"robust_sb"}
    assert "yaml" in libraries
    for name in libraries:
        assert declared & {
            each.lower() for each in (name.replace("_", "-"), name, *providers.get(name, ()))
        }, name
