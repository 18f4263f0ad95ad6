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
from robust_sb.swap.cargo import Ride, Whole, carry_both
from robust_sb.swap.carrier import Carrier, plain
from robust_sb.swap.conversion import Robust
from robust_sb.swap.notices import lengths_are_moot
from robust_sb.swap.registry import robust_class
from robust_sb.swap.routes import holds_batch_statistics
from robust_sb.swap.rows import ByRow, Padded

# Takes some rows of the input, and the slice that picks the same rows of its other arguments.
RowMethod = Callable[[Tensor, slice], Any]


class RowByRow(Robust):
    """Runs a method other than ``forward`` row by row. Its results may hold text."""

    def _by_row(
        self,
        method: RowMethod,
        x: Tensor,
        lengths: Any = None,
        dim: int = 1,
        *,
        mixes_rows: bool = False,
    ) -> Any:
        """Run ``method`` on each row's own frames if this is length-aware, else on the batch.

        A batch with no padding stays whole too, unless the method ``mixes_rows``.
        """
        if x.dim() == dim == 2:  # One spectrogram with no batch axis.
            return self._by_row(method, x.unsqueeze(0), dim=dim)[0]
        if is_capturing() or x.dim() <= dim:
            return method(plain(x), slice(None))
        frames = self._own_frames(x, lengths, dim)
        x, size = plain(x), x.size(dim)
        if not self.length_aware or (min(frames.tolist(), default=size) == size and not mixes_rows):
            return self._at_any_length(method, x, slice(None), dim)
        if holds_batch_statistics(self):
            self._site.say_batch_statistics(self)
            return self._at_any_length(method, x, slice(None), dim)
        if len(x) > 1:
            label = self._site.label(self)
            self._site.say(label, f"To be exact, {label} has to run row by row on this batch.")
        results = []
        for row, count in enumerate(frames.tolist()):
            rows = slice(row, row + 1)
            own = extend(x[rows].narrow(dim, 0, count), dim, 1)
            results.append(self._at_any_length(method, own, rows, dim))
        return _joined(results)

    def _own_frames(self, x: Tensor, lengths: Any, dim: int) -> Frames:
        cargo = x.cargo if isinstance(x, Carrier) else None
        if lengths is None and isinstance(cargo, Ride):
            return cargo.frames
        if lengths is None and self.length_aware and not isinstance(cargo, Whole):
            self._site.say_no_lengths(self, x, getattr(cargo, "where", None))
        return Frames.of(plain(x), lengths if self.length_aware else None, dim=dim)

    def _at_any_length(self, method: RowMethod, x: Tensor, rows: slice, dim: int) -> Any:
        call = ByRow(lambda own: method(own, rows), (Padded(x, Frames.of(x, dim=dim)),), {})
        with lengths_are_moot():
            output = call.run()[0]
        if call.extended:
            remedy = "so shorter input is extended with zeros. This is said once per model."
            self._say_once("fallback", f"needs {call.extended} frames or samples, {remedy}")
        return output


class Interface(RowByRow):
    """A ``Pretrained`` whose batches agree with one file at a time, if it is length-aware."""

    _first_module: ClassVar[str] = ""
    _in_hparams: ClassVar[tuple[str, ...]] = ()  # What stock takes from there, not from ``mods``.

    if TYPE_CHECKING:
        mods: Any
        hparams: Any
        device: Any

    def _parts(self) -> Iterator[tuple[str, Any]]:
        for name in robust_class(self)._in_hparams:
            yield f"hparams.{name}", getattr(self.hparams, name, None)

    def _carries_lengths(self) -> bool:
        """Whether this is length-aware, or starts with a container that holds a layer which is."""
        first = getattr(self.mods, self._first_module, None)
        return first.follows_lengths() if hasattr(first, "follows_lengths") else self.length_aware  # type: ignore[union-attr]

    def _with_carried_lengths(
        self, method: Callable[..., Any], x: Tensor, lengths: Any, *args: Any
    ) -> Any:
        """``method(x, lengths, *args)``, with the lengths on ``x`` and none left on the result."""
        if isinstance(x, Carrier) or not self._carries_lengths():
            return method(x, as_tensor(lengths), *args)
        lengths = torch.ones(len(x)) if lengths is None else as_tensor(lengths)
        return plain(method(*carry_both(x, lengths), *args))

    def _lengths_left(self, own: Tensor, lengths: Any) -> Tensor | None:
        """The lengths for stock's method, on what ``_by_row`` has made of a batch with these."""
        if lengths is not None and self.length_aware and len(own) == 1:
            return torch.ones(1, device=self.device)
        return as_tensor(lengths)


class EncodesBatches(Interface):
    """An interface with ``encode_batch(wavs, wav_lens)``."""

    _first_module = "encoder"

    def encode_batch(self, wavs: Tensor, wav_lens: Tensor) -> Any:
        """As stock."""
        return self._with_carried_lengths(super().encode_batch, wavs, wav_lens)  # type: ignore[misc]


def _joined(results: list[Any]) -> Any:
    """One batch's result from those of its rows. Tensors are padded with zeros."""
    first = results[0]
    if isinstance(first, tuple):
        return tuple(_joined(list(column)) for column in zip(*results, strict=True))
    if isinstance(first, list):
        return [item for result in results for item in result]
    if isinstance(first, dict):
        return {key: value for result in results for key, value in result.items()}
    for axis in range(1, first.dim()):
        size = max(result.size(axis) for result in results)
        results = [extend(result, axis, size) for result in results]
    return torch.cat(results)
