"""The bases of the inference interfaces, which bring lengths to stock's methods.

A method that only calls modules gets the lengths on its input. One whose own code reads across
time runs on one row after another.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from robust_sb.core.frames import Frames
from robust_sb.core.lengths import as_tensor, is_capturing
from robust_sb.core.padding import extend
from robust_sb.ragged.relative import carry_both, own_frames, with_frames
from robust_sb.ragged.tensor import Ragged, layout_of, plain
from robust_sb.swap import auditing
from robust_sb.swap.brain import extended
from robust_sb.swap.conversion import Robust
from robust_sb.swap.packed import in_groups
from robust_sb.swap.policy import Policy, recorded_with_weights
from robust_sb.swap.registry import OPTIONS, robust_class
from robust_sb.swap.statistics import holds_batch_statistics

# Takes some rows of the input, and the slice that picks the same rows of its other arguments.
RowMethod = Callable[[Tensor, slice], Any]


class Interface(Robust):
    """A ``Pretrained`` whose batches agree with one file at a time, if it is length-aware."""

    _first_module: ClassVar[str] = ""
    _in_hparams: ClassVar[tuple[str, ...]] = ()  # What stock takes from there, not from ``mods``.

    if TYPE_CHECKING:
        mods: Any
        hparams: Any
        device: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        asked = Policy(*map(kwargs.get, OPTIONS))
        super().__init__(*args, **kwargs)
        if recorded := recorded_with_weights(self):
            asked.over(recorded).apply(self)

    def _parts(self) -> Iterator[tuple[str, Any]]:
        for name in robust_class(self)._in_hparams:
            yield f"hparams.{name}", getattr(self.hparams, name, None)

    def _carries_lengths(self) -> bool:
        """Whether this interface is length-aware, or its first container holds a layer that is."""
        first = getattr(self.mods, self._first_module, None)
        return first.follows_lengths() if hasattr(first, "follows_lengths") else self.length_aware  # type: ignore[union-attr]

    def _with_carried_lengths(
        self, method: Callable[..., Any], x: Tensor, lengths: Any, *args: Any
    ) -> Any:
        """``method(x, lengths, *args)``, with the lengths on ``x`` and none left on the result."""
        if (min_samples := getattr(self, "_min_samples", 0)) and not isinstance(x, Ragged):
            x, lengths = extended(x, lengths, min_samples)
        if isinstance(x, Ragged) or not self._carries_lengths():
            return method(x, as_tensor(lengths), *args)
        lengths = torch.ones(len(x)) if lengths is None else as_tensor(lengths)

        frames = Frames.of(x, plain(lengths))

        def run(x: Tensor, own: Frames) -> Any:
            given = lengths if own is frames else own.relative(x)
            return plain(method(*carry_both(x, given, self._site.notices), *args))

        return plain(in_groups(self, run, x, frames)) if self._may_split() else run(x, frames)

    def _may_split(self) -> bool:
        """Whether groups of rows give what the whole batch does, for less work."""
        return self.length_aware and not any(holds_batch_statistics(p) for _, p in self._parts())

    def _by_row(
        self, method: RowMethod, x: Tensor, lengths: Any, dim: int = 1, mixes_rows: bool = False
    ) -> Any:
        """Run ``method`` on each row's own frames if this is length-aware, else on the batch.

        A batch with no padding stays whole too, unless the method ``mixes_rows``.
        """
        if x.dim() == dim == 2:  # One spectrogram with no batch axis.
            return self._by_row(method, x.unsqueeze(0), None, dim)[0]
        if is_capturing() or x.dim() <= dim:
            return method(plain(x), slice(None))
        frames, x = self._own_frames(x, lengths, dim), plain(x)
        if not self.length_aware or (frames.are_all(x.size(dim)) and not mixes_rows):
            return self._at_any_length(method, x, slice(None), dim)
        if holds_batch_statistics(self):
            message = "takes statistics from the padded batch. Put it in eval mode."
            self._site.warn_inexact(self, "batch statistics", message)
            return self._at_any_length(method, x, slice(None), dim)
        frames = frames.map(lambda counts: counts.clamp(min=1))  # Each row has its own text.
        x = with_frames(extend(x, dim, 1), frames, self._site.notices)
        rows = auditing.ByRow(lambda own, places: method(own, places[0]))
        output = rows.run(
            auditing.Arguments((x, [slice(i, i + 1) for i in range(len(frames))]), {})
        )
        rows.warn_if_extended(self._site, self)
        return plain(output)

    def _own_frames(self, x: Tensor, lengths: Any, dim: int) -> Frames:
        if lengths is None and self.length_aware:
            if (layout := layout_of(x)) is None:
                self._site.warn_no_lengths(self, x)
            elif layout.loss:
                self._site.warn_lost(layout.scope, layout.loss)
        return own_frames(x, lengths if self.length_aware else None, dim)

    def _at_any_length(self, method: RowMethod, x: Tensor, rows: slice, dim: int) -> Any:
        call = auditing.ByRow(lambda own: method(own, rows))
        output = call.on_whole(x, dim)
        call.warn_if_extended(self._site, self)
        return output

    def _lengths_left(self, own: Tensor, lengths: Any) -> Tensor | None:
        """The lengths for stock's method: 1 for a row that ``_by_row`` has cut, else as given."""
        if lengths is not None and self.length_aware and len(own) == 1:
            return torch.ones(1, device=self.device)
        return as_tensor(lengths)


class EncodesBatches(Interface):
    """An interface with ``encode_batch(wavs, wav_lens)``."""

    _first_module = "encoder"
    _min_samples = 0  # A policy's silence.

    def encode_batch(self, wavs: Tensor, wav_lens: Tensor) -> Any:
        return self._with_carried_lengths(super().encode_batch, wavs, wav_lens)  # type: ignore[misc]
