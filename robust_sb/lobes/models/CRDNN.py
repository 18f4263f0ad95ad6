"""CRDNN from one frame up."""

from speechbrain.lobes.models import CRDNN as stock

from robust_sb.nnet.containers import Chain
from robust_sb.swap.registry import drop_in


@drop_in
class CRDNN(Chain, stock.CRDNN):
    """Stock's, with ``fallback`` and ``length_aware``. ``forward`` also takes ``lengths``."""
