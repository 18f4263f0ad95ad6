"""Model parts, at the same paths as in ``speechbrain.lobes``."""

from robust_sb.compat.lazy import lazy

__getattr__ = lazy(__name__)
