"""Ways to run the small recipe in tests/cli/recipe."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

from robust_sb import cli

FOLDER = Path(__file__).parent / "recipe"
SCRIPT, YAML = str(FOLDER / "train.py"), str(FOLDER / "hparams.yaml")
LONG = "[2000, 2600, 3300, 4100]"


def recipe(output, script=SCRIPT, **overrides):
    options = [
        f"--{key}" if value is True else f"--{key}={value}" for key, value in overrides.items()
    ]
    return [str(script), YAML, "--output_folder", str(output), "--device=cpu", *options]


def command(words, output, **overrides):
    return cli.main([*words.split(), *recipe(output, **overrides)])


def plain_python(output, **overrides):
    argv = recipe(output, **overrides)
    with mock.patch.multiple(sys, argv=argv, path=[str(FOLDER), *sys.path]):
        runpy.run_path(argv[0], run_name="__main__")


def edited(folder, *replacements):
    """A copy of the script, with each old text replaced by the new one that follows it."""
    text = Path(SCRIPT).read_text(encoding="utf-8")
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    (folder / "tones.py").write_bytes((FOLDER / "tones.py").read_bytes())
    (folder / "edited.py").write_text(text, encoding="utf-8")
    return folder / "edited.py"


def results(output, stage="TEST"):
    return json.loads((output / f"{stage}.json").read_text(encoding="utf-8"))
