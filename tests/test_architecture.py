import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

PROBE = """
import speechbrain.inference.ASR, speechbrain.lobes.models.transformer.TransformerASR, sys

def state():
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("speechbrain.")]
    classes = {c for m in modules for c in vars(m).values() if type(c) is type}
    owners = *modules, *classes
    return {(o, name): v for o in owners for name, v in vars(o).items() if callable(v)}

before = state()
from robust_sb import *
after = state()
assert all(after[key] is value for key, value in before.items())
"""


def test_importing_the_package_replaces_nothing_in_speechbrain():
    subprocess.run([sys.executable, "-c", PROBE], cwd=ROOT, check=True)


SMALL_CORE = """
import sys, torch, robust_sb

def loaded():
    return [m.__file__ for n, m in sys.modules.items() if n.startswith("robust_sb") and m.__spec__]

robust_sb.Conv1d(4, 31, in_channels=4)(torch.ones(2, 3, 4))
robust_sb.ConvolutionalSpatialGatingUnit(8)(torch.ones(2, 3, 8))
lines = sum(len(open(file, "rb").readlines()) for file in loaded())
assert lines <= 8000, lines

from speechbrain.lobes.models.Xvector import Xvector
assert type(robust_sb.convert(Xvector())) is robust_sb.lobes.models.Xvector.Xvector
"""
DROP_INS = """
import importlib, pkgutil, sys, robust_sb
assert "torch" not in sys.modules
for name in "augment dataio decoders inference lobes nnet processing utils".split():
    for module in pkgutil.walk_packages(getattr(robust_sb, name).__path__, f"robust_sb.{name}."):
        if "huggingface" not in module.name:
            importlib.import_module(module.name)
others = "audit check cli corpus running shipping".split()
assert not [name for name in others if f"robust_sb.{name}" in sys.modules]
"""


@pytest.mark.parametrize("code", [SMALL_CORE, DROP_INS], ids=["a small core", "the drop-ins"])
def test_only_what_is_used_is_loaded(code):
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
