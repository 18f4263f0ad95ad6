"""How a module that has no class of ours runs on a padded batch.

Read ``verdict.py`` first, then ``questions.py`` and ``ladder.py``.
"""
