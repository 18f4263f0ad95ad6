"""Model parts, at the same paths as in ``speechbrain.lobes``."""
