"""One file for each family of operators. ``dispatch`` imports every file in this folder."""
