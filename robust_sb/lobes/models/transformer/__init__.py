"""Attention models, at the same paths as in ``speechbrain.lobes.models.transformer``."""
