"""The parts of ``robust-sb check``, which holds a recipe's data against its model."""
