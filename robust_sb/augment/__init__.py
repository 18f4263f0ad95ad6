"""Augmentation, at the same paths as in ``speechbrain.augment``."""
