"""SpeechBrain 1.0's path for ``integrations.huggingface``, which published YAML files still name.

Later releases load their files a second time under this path, so its classes are distinct ones.
"""

from robust_sb.swap.registry import pretrained_exports

__getattr__ = pretrained_exports(__name__)
