"""Tell whether some keys are all of a recipe's model up to its encoder's output, building nothing.

Only the recipe's code knows how its modules connect. So every module counts as part of the way
unless its name or its classes show that it comes after the encoder, or cannot need a length.
"""

import re
from collections.abc import Sequence

from robust_sb.check.hparams import DOWNLOADS, Hparams

_LATER_KEY = re.compile(
    r"(^|_)(lm|dec|decoder|classifier|searcher|scorer|aligner|tjoint|quantizer|mbart)(_|$)", re.I
)
_HARMLESS_CLASS = re.compile(
    r"\.(Linear|Embedding|Dropout|\w*Softmax|\w*ReLU|GELU|Swish|Tanh|Sigmoid|Identity|VanillaNN"
    r"|LayerNorm|InputNormalization|\w*Sequential|ModuleList|ModuleDict|EncoderWrapper"
    r"|\w*LM|Classifier|Pretrainer|AdaptedModel|LoRA)$"
)
_MODEL_CLASS = re.compile(r"\.lobes\.(models|downsampling)\.")


def left_out(hparams: Hparams, keys: Sequence[str]) -> list[str]:
    """The modules that ``keys`` do not hold, and that may run before the encoder's output."""
    listed = hparams.needs(["modules"])

    def matters(key: str) -> bool:
        classes = hparams.classes(key)
        if key not in listed:  # Frozen models are often kept out of `modules`.
            classes = [c for c in classes if _MODEL_CLASS.search(c) or DOWNLOADS.search(c)]
            if not hparams.tag(key).startswith(("!new:", "!apply:")):
                return False
        return not all(map(_HARMLESS_CLASS.search, classes))

    later = hparams.needs(key for key in hparams if _LATER_KEY.search(key) and key in listed)
    accounted = hparams.needs(keys) | {key for key in later if not hparams.downloads(key)}
    return [
        key
        for key in hparams
        if key not in accounted and not _LATER_KEY.search(key) and matters(key)
    ]
