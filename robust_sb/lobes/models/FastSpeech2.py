"""FastSpeech2 from one token up. Its padding tokens tell it each row's length.

A text for which it predicts no duration gives a spectrogram of 0 frames.
"""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from speechbrain.lobes.models import FastSpeech2 as stock
from torch import Tensor

from robust_sb.core.frames import Counts, Frames
from robust_sb.ragged.tensor import holds_ragged
from robust_sb.swap.conversion import Robust
from robust_sb.swap.entry import enter
from robust_sb.swap.following import attach_frames, bind, for_caller
from robust_sb.swap.layer import Composite
from robust_sb.swap.proxy import Proxy
from robust_sb.swap.registry import drop_in

_MEL_LENS = 7  # Their place among the outputs.


@drop_in
class PostNet(Composite, stock.PostNet):
    """SpeechBrain's ``PostNet``, with ``fallback`` and ``length_aware``."""


@drop_in
class DurationPredictor(Composite, stock.DurationPredictor):
    """A predictor for each token. If ``length_aware``, padding gets 0, and so no frames."""

    def forward(  # type: ignore[override]
        self, x: Tensor, x_mask: Tensor, num_frames: Counts | None = None
    ) -> Tensor:
        if torch.jit.is_scripting():
            self._refuse_scripted_counts(x, None, num_frames)
            return self._stock_forward(x, x_mask)
        else:
            frames = self._frames(x, None, num_frames)
            if frames is None:
                return self._stock_forward(x, x_mask)
            return frames.fill(self._run(x, frames, x_mask))


class _Synthesiser(Robust):
    """Runs stock's ``forward`` with the frames of the tokens, and then of the spectrogram."""

    padding_idx: int
    _time_dim = 1

    def forward(self, tokens: Tensor, *args: Any, num_frames: Any = None, **kwargs: Any) -> Any:
        """As stock. A text whose durations are all 0 gives a spectrogram of no frames."""
        if holds_ragged(tokens):
            return enter(self, self._site, (tokens, *args), kwargs)
        given = Frames.of(tokens, None, num_frames)
        tokens = given.fill(tokens, self.padding_idx)
        is_exact = self.length_aware or (self._is_unset and num_frames is not None)
        frames = Frames.from_mask(tokens != self.padding_idx) if is_exact else None
        output = self._stock.forward(Proxy(self, **self._children(frames)), tokens, *args, **kwargs)
        return for_caller(attach_frames(output, Frames(output[_MEL_LENS])), num_frames)

    def _takes_frames(self) -> bool:
        return self.length_aware or self._is_unset

    @classmethod
    def _children_with_frames(cls, module: Any) -> Iterator[tuple[str, Any, int]]:
        return iter(())

    def _children(self, tokens: Frames | None) -> dict[str, Any]:
        spectrogram = None

        def attend(name: str, frames: Frames | None, x: Tensor, **masks: Any) -> Any:
            if frames is not None:  # Stock's copy of the padding mask gives heads another row's.
                masks["src_mask"] = None
            return self._bound(name, frames)(x, **masks)

        def decoder(x: Tensor, **masks: Any) -> Any:
            nonlocal spectrogram
            if x.size(1) == 0:
                return x, []
            if tokens is not None:
                spectrogram = Frames.from_mask(~masks["src_key_padding_mask"])
            return attend("decoder", spectrogram, x, **masks)

        return {
            "encoder": partial(attend, "encoder", tokens),
            **{name: self._bound(name, tokens) for name in ("durPred", "pitchPred", "energyPred")},
            **{name: self._bound(name, tokens, dim=2) for name in ("pitchEmbed", "energyEmbed")},
            "decoder": decoder,
            "postnet": lambda x: self._bound("postnet", spectrogram)(x) if x.size(1) else x,
        }

    def _bound(self, path: str, frames: Frames | None, dim: int = 1) -> Any:
        child = self.get_submodule(path)  # type: ignore[attr-defined]
        return child if frames is None else bind(child, self._site.child(path), frames.along(dim))


@drop_in
class FastSpeech2(_Synthesiser, stock.FastSpeech2):
    """SpeechBrain's ``FastSpeech2``, with ``fallback`` and ``length_aware``."""


@drop_in
class FastSpeech2WithAlignment(_Synthesiser, stock.FastSpeech2WithAlignment):
    """SpeechBrain's ``FastSpeech2WithAlignment``, with ``fallback`` and ``length_aware``."""

    def _children(self, tokens: Frames | None) -> dict[str, Any]:
        children = super()._children(tokens)

        def durations(*args: Tensor) -> Any:  # Stock squeezes every axis, also that of one token.
            return SimpleNamespace(squeeze=lambda *_: children["durPred"](*args).squeeze(-1))

        def aligner(mel: Tensor, *args: Any) -> Any:
            spectrogram = Frames.from_mask((mel != self.padding_idx).any(1))
            network = Proxy(
                self.aligner,
                key_layer=self._bound("aligner.key_layer", tokens, dim=2),
                query_layer=self._bound("aligner.query_layer", spectrogram, dim=2),
            )
            return network.forward(mel, *args)

        return children | {"durPred": durations} | ({} if tokens is None else {"aligner": aligner})


@drop_in
class SPNPredictor(Robust, stock.SPNPredictor):
    """SpeechBrain's ``SPNPredictor``, with ``fallback`` and ``length_aware``."""
