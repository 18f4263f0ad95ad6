"""Base classes for robust modules that have a time axis."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from robust_sb.compat.torch_internals import as_forward_of, children, ddp_round, is_inside_ddp
from robust_sb.core.diagnosis import InputTooShortError
from robust_sb.core.frames import Counts, Frames
from robust_sb.core.lengths import Lengths, check_rows, is_capturing, to_num_frames
from robust_sb.fast.packing import Packing
from robust_sb.ragged.notices import Site
from robust_sb.ragged.tensor import holds_ragged, layout_of
from robust_sb.swap.conversion import Robust
from robust_sb.swap.entry import enter, output_and_lengths
from robust_sb.swap.following import attach_frames, bind, follow, for_caller
from robust_sb.swap.given import forward_parameters, lengths_argument
from robust_sb.swap.packed import packed
from robust_sb.swap.plan import foreign_modules
from robust_sb.swap.proxy import Proxy


class TakesFrames:
    """A module whose ``forward`` takes a ``Frames`` as ``num_frames``, and carried lengths."""

    length_aware: bool = False  # While stock's constructor runs a dummy input.
    _is_unset = False
    _adds_lengths = False  # Whether ``lengths`` is an argument of ours, which stock's lacks.
    _is_in_stock_code = False
    _site: Site
    _time_dim = 1
    __jit_ignored_attributes__: ClassVar[list[str]] = ["_site"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if holds_ragged((args, kwargs)):
            return enter(self, self._site, args, kwargs)
        if self._is_unset and self._adds_lengths and "lengths" in kwargs:
            # Stock's containers pass lengths to any layer with that argument. Stock's own
            # layer has none, so for stock's arithmetic they are ignored.
            if torch.compiler.is_dynamo_compiling():
                is_offered = self._is_in_stock_code
            else:
                is_offered = (
                    sys._getframe(1).f_globals.get("__name__", "").startswith("speechbrain.")
                )
            kwargs["lengths"] = None if is_offered else kwargs["lengths"]
        return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def forward_with_lengths(
        self, x: Tensor, lengths: Lengths, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the output and its relative lengths, which round to exact frame counts.

        Under DDP its gradients are averaged as those of ``forward`` are.
        """
        is_own_call = not is_capturing() and torch.is_grad_enabled() and not is_inside_ddp()
        if not (wrapper := is_own_call and ddp_round(self)):
            return output_and_lengths(self, x, lengths, **kwargs)
        with as_forward_of(wrapper) as finish:
            y, after = output_and_lengths(self, x, lengths, **kwargs)
        return finish(y), after

    def _follow(self, frames: Frames, x: Tensor, **kwargs: Any) -> tuple[Any, Frames]:
        return follow(self, self._site, frames, x, **kwargs)

    def _takes_frames(self) -> bool:
        return self.length_aware or self._is_unset

    def _is_aware(self) -> bool:
        """Whether to be exact from stock's own arguments too, such as ``wav_len``."""
        return self.length_aware

    def _frames_of(self, x: Tensor, lengths: Any, num_frames: Any) -> Frames:
        return Frames.of(x, lengths, num_frames, self._time_dim)

    @classmethod
    def _children_with_frames(cls, module: Any) -> Iterator[tuple[str, Any, int]]:
        """The children that get frames: each one's name, itself and its time axis."""
        return iter(())


class Layer(TakesFrames, Robust):
    """Runs stock's ``forward``, or ``_run`` if it is length-aware and has lengths.

    Methods that ``forward`` reaches outside an ``is_scripting`` test must stay scriptable.
    """

    def __prepare_scriptable__(self) -> Any:
        if self.length_aware:
            foreign = foreign_modules(self)
            for path, module in self.named_modules():  # type: ignore[attr-defined]
                if id(module) in foreign:
                    (self._site.child(path) if path else self._site).warn_captured(module)
                    break
        return self

    def _configure(self, fallback: str, length_aware: bool) -> None:
        super()._configure(fallback, length_aware)
        self._time_dim = self._find_time_dim()
        self._adds_lengths = lengths_argument(forward_parameters(self._stock)) is None

    def _find_time_dim(self) -> int:
        return type(self)._time_dim

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, num_frames: Counts | None = None
    ) -> Tensor:
        """As stock, but relative ``lengths`` or ``num_frames`` end each row."""
        if torch.jit.is_scripting():
            self._refuse_scripted_counts(x, lengths, num_frames)
            return self._stock_forward(x)
        else:
            frames = self._frames(x, lengths, num_frames)
            y = self._route(x, frames)
            return y if frames is None else for_caller(y, num_frames)

    def _route(self, x: Tensor, frames: Frames | None) -> Any:
        """``forward`` outside TorchScript, for a layer that has work to do without lengths too."""
        return self._stock_forward(x) if frames is None else self._run(x, frames)

    def _run(self, x: Tensor, frames: Frames) -> Any:
        """The output for a padded batch, in which each row gets what it gets alone."""
        raise NotImplementedError

    def _frames(self, x: Tensor, lengths: Any, num_frames: Any) -> Frames | None:
        """The frames to work with, or None to take the batch as a whole, as stock does."""
        if not self._takes_frames():
            return None
        is_aware = self._is_aware()
        if num_frames is not None or (lengths is not None and (is_aware or self._adds_lengths)):
            return self._frames_of(x, lengths, num_frames)
        if not is_aware or is_capturing() or layout_of(x):
            return None
        if x.size(self._time_dim) > 1 and self._reads_padding():
            self._site.warn_no_lengths(self, x)
        return None

    def _reads_padding(self) -> bool:
        """Whether, without lengths, a row's own frames may depend on what follows them."""
        return True

    def _scripted_counts(self, x: Tensor, lengths: Tensor | None, num_frames: Any) -> Tensor | None:
        """``_frames`` for TorchScript, which has only tensors."""
        is_used = self.length_aware or self._is_unset
        if is_used and isinstance(num_frames, Tensor):
            check_rows("num_frames", num_frames, x.size(0))
            return num_frames.to(x.device)
        if is_used and lengths is not None:
            return to_num_frames(lengths, x.size(self._time_dim), x.size(0)).to(x.device)
        return None

    def _refuse_scripted_counts(self, x: Tensor, lengths: Tensor | None, num_frames: Any) -> None:
        if self._scripted_counts(x, lengths, num_frames) is not None:
            raise RuntimeError("This layer takes no lengths under TorchScript. Use torch.compile.")

    def _require_frames(self, x: Tensor) -> None:
        if x.size(self._time_dim) == 0:
            raise InputTooShortError(0, 1, self._path)

    def _report_short(self, x: Tensor, frames: Frames | None, needed: int, remedy: str) -> None:
        """Say once per model that an input has fewer than the ``needed`` frames."""
        if needed == 1 or is_capturing() or "fallback" in self._site.notices.said:
            return
        shortest = x.size(self._time_dim if frames is None else frames.dim)
        once = "This is said once per model."
        if frames is not None and shortest >= needed:
            if not frames.is_known:  # Looking at the counts would wait on the device.
                self._warn_once("fallback", f"{remedy} for any row under {needed} frames. {once}")
                return
            shortest = min(frames.tolist(), default=shortest)
        if shortest < needed:
            cause = f"got {shortest} frames where stock SpeechBrain needs {needed}"
            self._warn_once("fallback", f"{cause}, and {remedy}. {once}")


class Composite(Layer):
    """Runs stock's ``forward`` with the frames handed to its children, each by its own route.

    ``_bound`` names the children that see the input's frames. By default all of them do.
    """

    _bound: ClassVar[tuple[str, ...] | None] = None

    @classmethod
    def _children_with_frames(cls, module: Any) -> Iterator[tuple[str, Any, int]]:
        table = children(module).items()
        bound = cls._bound
        return iter([(n, c, cls._axis_of(n)) for n, c in table if bound is None or n in bound])

    @classmethod
    def _axis_of(cls, name: str) -> int:
        """The time axis of what the child called ``name`` gets."""
        return cls._time_dim

    def _run(self, x: Tensor, frames: Frames, *args: Any, **kwargs: Any) -> Any:
        return self._stock.forward(self._with_frames(frames), x, *args, **kwargs)

    def _with_frames(self, frames: Frames, **replaced: Any) -> Any:
        """A stand-in for ``self`` whose children have ``frames``, but for the ``replaced``."""
        for name, child, dim in self._children_with_frames(self):
            if name not in replaced:
                replaced[name] = bind(child, self._site.child(name), frames.along(dim))
        return Proxy(self, **replaced)

    def _with_packing(self, packing: Packing, **replaced: Any) -> Any:
        """A stand-in for ``self`` whose children take packed frames, but for the ``replaced``."""
        for name, child, _ in self._children_with_frames(self):
            if name not in replaced and child is not None:
                replaced[name] = packed(child, self._site.child(name), packing)
        return Proxy(self, **replaced)

    def _run_strided(self, x: Tensor, frames: Frames, main: str, shortcut: str) -> Any:
        """``_run`` for a block in which only ``main`` and ``shortcut`` see the input's frames."""
        y, after = follow(getattr(self, main), self._site.child(main), frames, x)
        side = bind(getattr(self, shortcut), self._site.child(shortcut), frames)
        y = self._stock.forward(self._with_frames(after, **{main: lambda _: y, shortcut: side}), x)
        return attach_frames(y, after)


class PacksChildren(Composite):
    """A module whose own code treats each frame by itself, so it runs on packed frames."""

    def _run(self, x: Tensor, frames: Frames, *args: Any, **kwargs: Any) -> Any:
        return super()._run(*frames.clean(x), *args, **kwargs)

    def _packed(self, packing: Packing) -> Callable[..., Tensor]:
        return partial(self._stock.forward, self._with_packing(packing))
