"""Data loading, at the same paths as in ``speechbrain.dataio``."""
