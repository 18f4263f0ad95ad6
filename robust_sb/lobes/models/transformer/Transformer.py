"""The Transformer encoder, whose ``ffn_type="1dcnn"`` convolves over time."""

from speechbrain.lobes.models.transformer import Transformer as stock

from robust_sb.swap.encoder import Encoder, EncoderLayer
from robust_sb.swap.registry import drop_in


@drop_in
class TransformerEncoderLayer(EncoderLayer, stock.TransformerEncoderLayer):
    """One layer of ``TransformerEncoder``."""


@drop_in
class TransformerEncoder(Encoder, stock.TransformerEncoder):
    """Stock's, with ``fallback`` and ``length_aware``."""
