"""Drop-in replacements for ``speechbrain.utils``."""
