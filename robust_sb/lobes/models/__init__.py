"""Models, at the same paths as in ``speechbrain.lobes.models``."""
