"""A package only so that mypy tells its train.py from the other recipe's."""
