import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

PROBE = """
import speechbrain.inference.ASR, speechbrain.lobes.models.transformer.TransformerASR, sys

def state():
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("speechbrain.")]
    classes = {c for m in modules for c in vars(m).values() if type(c) is type}
    owners = *modules, *classes
    return {(o, name): v for o in owners for name, v in vars(o).items() if callable(v)}

before = state()
import robust_sb
after = state()
assert all(after[key] is value for key, value in before.items())
"""


def test_importing_the_package_replaces_nothing_in_speechbrain():
    subprocess.run([sys.executable, "-c", PROBE], cwd=ROOT, check=True)
