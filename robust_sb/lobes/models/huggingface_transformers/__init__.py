"""SpeechBrain 1.0's path for ``integrations.huggingface``, which published YAML files still name.

Later releases load their files a second time under this path, so its classes are distinct ones.
"""

from robust_sb.compat.lazy import lazy
from robust_sb.swap.registry import PRETRAINED

_HOME = __name__.removeprefix("robust_sb.")
__getattr__ = lazy(__name__, {f"{_HOME}.{m}": n for n, m in PRETRAINED.items()})
