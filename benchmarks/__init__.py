"""Benchmarks. Run them from the repository root, on an otherwise idle machine."""
