"""Layers, at the same paths as in ``speechbrain.nnet``."""
