"""SpeechBrain's sequence losses, kept finite on empty rows, with a count of what cannot be learnt.

Each loss takes stock's arguments and returns stock's value wherever that is finite. A NaN in a
row's own frames always reaches the loss. ``report`` holds the counts for this process. Each
distinct message is a warning the first time and a debug line afterwards.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from speechbrain.nnet import losses as stock
from torch import Tensor

from robust_sb.core.context import is_muted
from robust_sb.core.ctc import frames_needed_by_row
from robust_sb.core.lengths import (
    as_tensor,
    check_lengths,
    check_rows,
    frame_mask,
    is_capturing,
    on_host,
    to_num_frames,
    upload,
)
from robust_sb.ragged.relative import unwrap_ragged, with_frames
from robust_sb.ragged.tensor import layout_of, plain
from robust_sb.swap import auditing
from robust_sb.swap.registry import FUNCTIONS

logger = logging.getLogger(__name__)


@dataclass
class LossReport:
    """What the losses have met since the last ``reset``. A row counts once for each call.

    Attributes
    ----------
    ctc_infeasible : int
        Rows with too few frames for their CTC target, whose loss and gradient are 0.
    empty_targets : int
        Rows whose target has no tokens.
    nan_in_padding : int
        Rows whose padding held NaN, which was left out of the loss. The model's own gradients may
        still be NaN.
    """

    ctc_infeasible: int = 0
    empty_targets: int = 0
    nan_in_padding: int = 0
    _said: set[str] = field(default_factory=set, repr=False, compare=False)

    def reset(self) -> None:
        """Set the counts to 0 and let each warning be given again."""
        self.ctc_infeasible = self.empty_targets = self.nan_in_padding = 0
        self._said.clear()

    def _add(self, kind: str, rows: int, message: str) -> None:
        """Count ``rows``. A message that recurs, as it does in each epoch, is logged as debug."""
        if rows and not is_muted():
            setattr(self, kind, getattr(self, kind) + rows)
            level = logging.DEBUG if message in self._said else logging.WARNING
            self._said.add(message)
            logger.log(level, "%s (%s: %d so far)", message, kind, getattr(self, kind))


report = LossReport()


def ctc_min_frames(targets: Tensor, target_lens: Tensor) -> Tensor:
    """The frames that CTC needs for each row: its tokens, plus a blank between equal neighbours.

    Example
    -------
    >>> ctc_min_frames(torch.tensor([[1, 2, 2, 3], [4, 5, 0, 0]]), torch.tensor([1.0, 0.5]))
    tensor([5, 2])
    """
    batch_size, width = targets.shape
    num_tokens = to_num_frames(target_lens, width, batch_size).to(targets.device)
    return frames_needed_by_row(targets, num_tokens)


def ctc_infeasible(
    log_probs: Tensor, targets: Tensor, input_lens: Tensor, target_lens: Tensor
) -> Tensor:
    """Which rows have too few frames for their target, given the arguments of ``ctc_loss``.

    Example
    -------
    >>> targets, lens = torch.tensor([[1, 2], [1, 1]]), torch.ones(2)
    >>> ctc_infeasible(torch.zeros(2, 2, 3), targets, lens, lens)
    tensor([False,  True])
    """
    num_frames = to_num_frames(input_lens, log_probs.size(1), log_probs.size(0))
    return num_frames.to(targets.device) < ctc_min_frames(targets, target_lens)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lens: Tensor,
    target_lens: Tensor,
    blank_index: int,
    reduction: str = "mean",
) -> Tensor:
    """CTC loss that reports the rows it cannot learn, and accepts empty inputs and targets.

    An empty target trains its row towards blanks. With ``reduction="batch"`` it counts as one
    token, as it does for ``"mean"``.

    Example
    -------
    >>> log_probs, lens = torch.zeros(1, 3, 2).log_softmax(-1), torch.ones(1)
    >>> ctc_loss(log_probs, torch.zeros(1, 0).long(), lens, 0 * lens, 0, reduction="batch")
    tensor([2.0794])
    """
    log_probs, input_lens = unwrap_ragged(log_probs, input_lens)
    targets, input_lens = plain(targets), on_host(input_lens)
    target_lens, (batch_size, time, _) = as_tensor(plain(target_lens)), log_probs.shape
    check_rows("lengths", target_lens, batch_size)
    num_frames = to_num_frames(input_lens, time, batch_size)
    nan = log_probs.detach().sum(-1).isnan()
    valid = frame_mask(upload(num_frames, nan.device), time)
    if not is_capturing():
        shares = upload(target_lens, targets.device)
        needed = frames_needed_by_row(targets, (shares.float() * targets.size(1)).round())
        read = [
            upload(each, nan.device).float() for each in (needed, (nan & ~valid).any(1), shares)
        ]
        needed, stray, shares = torch.stack(read).cpu()  # One wait.
        needed, target_lens = needed.long(), target_lens if target_lens.is_cpu else shares
    num_tokens = to_num_frames(target_lens, targets.size(1), batch_size)
    if not is_capturing():
        _count_infeasible(num_frames, needed)
        _count_empty("ctc_loss", num_tokens == 0)
        _count_nan_in_padding("ctc_loss", stray.long())

    # torch refuses a tensor with no elements, so it gets one step of padding.
    if time == 0:
        log_probs, input_lens = torch.nn.functional.pad(log_probs, (0, 0, 0, 1)), input_lens * 0
    if targets.size(1) == 0:
        targets, target_lens = targets.new_zeros(batch_size, 1).long(), target_lens * 0

    by_row = reduction in ("batch", "none")
    loss = stock.ctc_loss(
        log_probs, targets, input_lens, target_lens, blank_index, "none" if by_row else reduction
    )
    if reduction == "batch":
        loss = loss / upload(num_tokens.clamp(min=1), loss.device)
    # Zeroing the loss of an infeasible row can erase a NaN with it.
    broken = (nan & valid).any(1)
    return loss + torch.where(broken if by_row else broken.any(), torch.nan, 0.0).to(loss.dtype)


def nll_loss(
    log_probabilities: Tensor,
    targets: Tensor,
    length: Tensor | None = None,
    label_smoothing: float = 0.0,
    allowed_len_diff: int = 3,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Negative log-likelihood, in which a row with no targets has a loss and a gradient of 0.

    Example
    -------
    >>> log_probs, targets = torch.zeros(2, 3, 2).log_softmax(-1), torch.ones(2, 3)
    >>> nll_loss(log_probs, targets, torch.tensor([1.0, 0.0]), reduction="batch")
    tensor([0.6931, 0.0000])
    """
    log_probabilities, length = unwrap_ragged(log_probabilities, as_tensor(length))
    targets = plain(targets)
    class_dim = -1 if log_probabilities.dim() == 3 else 1
    if class_dim == -1:
        log_probabilities, targets = stock.truncate(log_probabilities, targets, allowed_len_diff)
    if length is not None:
        check_lengths(length, len(targets))
        length = upload(length, targets.device)

    if targets.dim() > 1 and targets.size(1) == 0:
        _count_empty("nll_loss", torch.ones(len(targets)))
        nothing = log_probabilities.sum(class_dim)
        if reduction == "batch":
            return nothing.flatten(1).sum(1)
        return nothing.sum() if reduction in ("mean", "batchmean") else nothing

    if length is not None:
        valid = stock.compute_length_mask(targets.long(), length).bool()
        empty = ~valid.flatten(1).any(1)
        _count_empty("nll_loss", empty)
        _count_nan_in_padding(
            "nll_loss", log_probabilities.detach().sum(class_dim).isnan() & ~valid
        )
        log_probabilities = torch.where(valid.unsqueeze(class_dim), log_probabilities, 0.0)
        # An empty row now holds zeros, so any divisor will do where stock would divide by 0.
        if is_capturing() or empty.any():
            length = torch.where(empty if reduction == "batch" else empty.all(), 1.0, length)
    return stock.nll_loss(
        log_probabilities, targets, length, label_smoothing, allowed_len_diff, weight, reduction
    )


def kldiv_loss(
    log_probabilities: Tensor,
    targets: Tensor,
    length: Tensor | None = None,
    label_smoothing: float = 0.0,
    allowed_len_diff: int = 3,
    pad_idx: int = 0,
    reduction: str = "mean",
) -> Tensor:
    """Divergence from smoothed labels, which stays finite on a row with no targets.

    With label smoothing it finds padding by ``pad_idx`` and not by ``length``, as stock does.

    Example
    -------
    >>> log_probs, targets = torch.zeros(2, 1, 2).log_softmax(-1), torch.tensor([[1], [0]])
    >>> kldiv_loss(log_probs, targets, torch.tensor([1.0, 0.0]), 0.1, reduction="batch")
    tensor([0.3681, 0.0000])
    """
    if label_smoothing <= 0:
        return nll_loss(log_probabilities, targets, length, reduction=reduction)

    (log_probabilities, length), targets = unwrap_ragged(log_probabilities, length), plain(targets)
    length = torch.ones(len(targets)) if length is None else on_host(length)
    check_lengths(length, len(targets))
    empty = (length == 0) | (targets.numel() == 0)
    _count_empty("kldiv_loss", empty)
    length, empty = upload(length, targets.device), upload(empty, targets.device)
    nan = log_probabilities.detach().sum(-1).isnan().reshape(targets.shape)
    _count_nan_in_padding("kldiv_loss", nan & (targets == pad_idx))
    given = log_probabilities.contiguous(), targets.contiguous(), torch.where(empty, 1.0, length)
    loss = stock.kldiv_loss(*given, label_smoothing, allowed_len_diff, pad_idx, reduction)
    return torch.where(empty, 0.0, loss) if reduction == "batch" else loss


def get_si_snr_with_pitwrapper(source: Tensor, estimate_source: Tensor) -> Tensor:
    """SI-SNR. If either argument carries lengths, each row is scored on its own samples."""
    return _on_own_samples(stock.get_si_snr_with_pitwrapper, source, estimate_source)


def get_snr_with_pitwrapper(source: Tensor, estimate_source: Tensor) -> Tensor:
    """SNR. If either argument carries lengths, each row is scored on its own samples."""
    return _on_own_samples(stock.get_snr_with_pitwrapper, source, estimate_source)


_LOSSES = ctc_loss, nll_loss, kldiv_loss, get_si_snr_with_pitwrapper, get_snr_with_pitwrapper
FUNCTIONS.update({getattr(stock, loss.__name__): loss for loss in _LOSSES})


def _on_own_samples(loss: Callable[..., Tensor], source: Tensor, estimate: Tensor) -> Tensor:
    """Run ``loss`` row by row, since stock's divides by the padded size as a tensor."""
    carried = (own.frames(plain(x)) for x in (source, estimate) if (own := layout_of(x)))
    frames = next((own for own in carried if own and (own.dim, own.batch_dim) == (1, 0)), None)
    if frames is None:
        return loss(source, estimate)
    frames = frames.map(lambda counts: counts.clamp(min=1))
    both = tuple(with_frames(plain(x), frames) for x in (source, estimate))
    return torch.cat(auditing.ByRow(loss).each(auditing.Arguments(both, {})))


def _count_infeasible(num_frames: Tensor, needed: Tensor) -> None:
    for has, needs in zip(num_frames.tolist(), needed.tolist(), strict=True):
        if has < needs:
            message = (
                f"ctc_loss: a row has too few frames for its target ({has} frames, needs {needs}), "
                "so nothing is learnt from it. Subsample less or use larger tokens."
            )
            report._add("ctc_infeasible", 1, message)


def _count_empty(loss: str, empty: Tensor) -> None:
    if not is_capturing():
        report._add("empty_targets", int(empty.sum()), f"{loss}: a row has an empty target.")


def _count_nan_in_padding(loss: str, nan: Tensor) -> None:
    if not is_capturing():
        message = (
            f"{loss}: the model gave NaN in a row's padding. The loss leaves it out, but the "
            "model's gradients may be NaN. robust_sb.convert mends attention over an empty row."
        )
        report._add("nan_in_padding", int(nan.reshape(len(nan), -1).any(1).sum()), message)
