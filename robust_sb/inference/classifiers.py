"""The classifier interface, whose embeddings agree with one file at a time if length-aware."""

from speechbrain.inference import classifiers as stock
from torch import Tensor

from robust_sb.inference._exact import follow_waveforms, needs_exact_lengths
from robust_sb.swap.conversion import Robust, drop_in
from robust_sb.swap.proxy import Proxy


@drop_in
class EncoderClassifier(Robust, stock.EncoderClassifier):
    """Stock's, with ``fallback`` and ``length_aware``."""

    def encode_batch(
        self, wavs: Tensor, wav_lens: Tensor | None = None, normalize: bool = False
    ) -> Tensor:
        """As stock."""
        features = self.mods.compute_features
        if wav_lens is None or not needs_exact_lengths(self, features):
            return super().encode_batch(wavs, wav_lens, normalize)
        wavs = wavs.unsqueeze(0) if wavs.dim() == 1 else wavs
        feats, lengths = follow_waveforms(features, wavs, wav_lens, self.device)
        ready = Proxy(self, mods=Proxy(self.mods, compute_features=lambda _: feats))
        return stock.EncoderClassifier.encode_batch(ready, wavs, lengths, normalize)
