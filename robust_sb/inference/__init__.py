"""Inference interfaces, at the same paths as in ``speechbrain.inference``.

Those that run row by row also take lengths that the input carries. They extend input that is too
short for their model with zeros, run a row of length 0 as one zero, and pad their outputs with
zeros. Those that sample, DiffWave and SGMSE, draw other noise in a batch than alone.
"""

from robust_sb.compat.lazy import lazy

__getattr__ = lazy(__name__)
