"""Data loading, at the same paths as in ``speechbrain.dataio``."""

from robust_sb.compat.lazy import lazy

__getattr__ = lazy(__name__)
