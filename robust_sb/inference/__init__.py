"""Inference interfaces, at the same paths as in ``speechbrain.inference``."""
