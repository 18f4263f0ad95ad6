"""Collation that accepts empty tensors, and can put the lengths on them."""

from collections.abc import Callable
from typing import Any

import torch
from speechbrain.dataio import batch as stock
from speechbrain.utils import data_utils
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.core.lengths import Lengths
from robust_sb.ragged.relative import unwrap_ragged
from robust_sb.swap.brain import carrying_lengths


def batch_pad_right(
    tensors: list[Tensor], mode: str = "constant", value: float = 0
) -> tuple[Tensor, Tensor]:
    """Pad and stack as SpeechBrain does, giving every empty tensor a relative length of 0.

    An empty tensor takes the type and trailing shape of its batch mates. Otherwise
    ``torch.tensor([])``, which is float, would turn a whole batch of tokens into floats.
    """
    empty = [tensor.dim() > 0 and len(tensor) == 0 for tensor in tensors]
    if not any(empty):
        return data_utils.batch_pad_right(tensors, mode=mode, value=value)

    lengths = torch.zeros(len(tensors))
    filled = [row for row, is_empty in enumerate(empty) if not is_empty]
    if not filled:
        widest = max(tensors, key=Tensor.dim)
        return widest.new_empty(len(tensors), *widest.shape), lengths

    mates, lengths[filled] = data_utils.batch_pad_right(
        [tensors[row] for row in filled], mode=mode, value=value
    )
    data = mates.new_full((len(tensors), *mates.shape[1:]), value)
    data[filled] = mates
    return data, lengths


def unpad(x: Tensor, lengths: Lengths) -> list[Tensor]:
    """The reverse of ``batch_pad_right``: each row of ``[batch, time, ...]``, cut to its length.

    >>> unpad(torch.tensor([[1, 2], [3, 0]]), [1.0, 0.5])
    [tensor([1, 2]), tensor([3])]
    """
    x, lengths = unwrap_ragged(x, lengths)
    return [row[:count] for row, count in zip(x, Frames.of(x, lengths).tolist(), strict=True)]


class PaddedBatch(stock.PaddedBatch):
    """SpeechBrain's ``PaddedBatch``, in which an empty tensor has a relative length of 0.

    Pass it to a data loader as ``collate_fn``. With ``length_aware=True``, padded sequences of
    floats carry their lengths, so that length-aware modules need no lengths argument. If all rows
    are empty, the data has no steps: our losses and searchers accept that, and a convolution raises
    ``InputTooShortError``.

    Example
    -------
    >>> batch = PaddedBatch([{"tokens": torch.LongTensor([])}, {"tokens": torch.LongTensor([])}])
    >>> batch.tokens.data.shape, batch.tokens.lengths
    (torch.Size([2, 0]), tensor([0., 0.]))
    """

    length_aware = False

    def __init__(
        self,
        examples: list[dict[str, Any]],
        padded_keys: list[str] | None = None,
        device_prep_keys: list[str] | None = None,
        padding_func: Callable[..., tuple[Tensor, Tensor]] = batch_pad_right,
        *args: Any,
        length_aware: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(examples, padded_keys, device_prep_keys, padding_func, *args, **kwargs)
        self.__setstate__({"length_aware": length_aware})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.length_aware:  # A tensor that comes from a loader's worker has lost its lengths.
            carrying_lengths(self)
