import ast
import re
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


def test_imports_point_down_the_documented_levels():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| \w+ \| (`.*?) \|", page, re.MULTILINE)
    level = {name: -i for i, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    for path in (ROOT / "robust_sb").rglob("*.py"):
        own = path.relative_to(ROOT / "robust_sb").with_suffix("").parts[0]
        if own.startswith("_"):
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("robust_sb."):
                assert level[node.module.split(".")[1]] <= level[own], f"{path}: {node.module}"


def test_importing_the_package_replaces_nothing_in_speechbrain():
    subprocess.run([sys.executable, "-c", PROBE], cwd=ROOT, check=True)
