"""The ragged tensor, which takes lengths through any Python, and the audit that checks it."""

from robust_sb.ragged import dispatch

__all__ = ["dispatch"]
