"""Manifests and audio, as people save them, and the loaders that read them."""
