"""Manifests and audio, as people save them."""
