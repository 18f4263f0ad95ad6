"""Run a script of `scripts/` in a fork, which saves importing torch, and read what it leaves."""

import ast
import gc
import logging
import os
import runpy
import sys
import tempfile
import traceback
from functools import cache
from pathlib import Path

import pytest
import torch
import yaml
from speechbrain.utils import distributed

from robust_sb import cli

FOLDER = Path(__file__).parent / "scripts"
PYTHON, RUN = None, "run --no-length-aware"
KILLED = -9


def scripts(*files):
    trees = {file: ast.parse((FOLDER / file).read_bytes()) for file in files}
    return {
        node.name: FOLDER / file
        for file, tree in trees.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef)
    }


def launch(words, script, name, folder, **environment):
    """The exit status. What the script prints goes to the test's captured output."""
    return _wait(_fork(words, script, name, folder, environment))


def launch_two(words, script, name, folder, **environment):
    """The exit statuses of two ranks, which meet in a file."""
    with tempfile.TemporaryDirectory() as scratch:
        environment |= {"STORE": f"file://{scratch}/store", "WORLD_SIZE": "2"}
        ranks = [environment | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
        return [*map(_wait, [_fork(words, script, name, folder, rank) for rank in ranks])]


def _wait(process):
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def _fork(words, script, name, folder, environment):
    if torch.cuda.is_available():
        pytest.skip("Beside a GPU, autograd cannot run in a fork. Set CUDA_VISIBLE_DEVICES=''.")
    folder.mkdir(exist_ok=True)
    _warm_up()
    if process := os.fork():
        return process
    status = 1
    try:
        gc.disable()  # A collection would have the fork copy every page.
        os.chdir(folder)
        os.environ.update(environment)
        logging.root.handlers.clear()
        distributed.MAIN_PROC_ONLY = 0  # In SpeechBrain 1.0.0, an earlier test's error raises it.
        if words is PYTHON:
            sys.argv, sys.path[:0] = [str(script), name], [str(FOLDER)]
            runpy.run_path(str(script), run_name="__main__")
        status = 0 if words is PYTHON else cli.main([*words.split(), str(script), name])
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


@cache
def _warm_up():
    """Do here the imports and checks that each fork would otherwise do again."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        cli.main(["run", str(FOLDER / "as_recipes.py"), "summarises_a_training_metric"])


def files_in(folder):
    """Every file's contents and every folder. A time in a checkpoint's name becomes its rank."""
    saved = sorted(folder.rglob("CKPT+2*"), key=lambda path: _meta(path / "CKPT.yaml")["unixtime"])
    ranks = {path.name: f"CKPT {rank}" for rank, path in enumerate(saved)}
    return {
        "/".join(ranks.get(part, part) for part in path.relative_to(folder).parts): _read(path)
        for path in folder.rglob("*")
    }


def _meta(path):
    return yaml.safe_load(path.read_bytes())


def _read(path):
    if path.is_dir():
        return None
    if path.name == "CKPT.yaml":
        return _meta(path) | {"unixtime": None}
    return _plain(torch.load(path)) if path.read_bytes()[:2] == b"PK" else path.read_text()


def _plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
