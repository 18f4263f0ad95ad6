"""The ragged tensor, which takes lengths through any Python."""

from robust_sb.ragged import dispatch
