"""Signal processing, at the same paths as in ``speechbrain.processing``."""
