"""The ragged tensor, which takes lengths through any Python."""
