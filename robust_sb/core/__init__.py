"""Arithmetic on lengths and padding, and errors. Nothing here holds module state."""
