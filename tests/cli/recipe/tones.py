"""Noisy tones in place of speech. The script imports this from beside itself."""

import torch
from speechbrain.dataio.dataset import DynamicItemDataset


def make_dataset(sizes):
    entries = {}
    for index, size in enumerate(sizes):
        word, noise = index % 3 + 1, torch.Generator().manual_seed(size)
        sig = torch.sin(torch.arange(size) * word * 0.7) + torch.randn(size, generator=noise)
        tokens = torch.tensor([word])
        entries[f"u{index}"] = {"length": size, "sig": sig, "words": [word], "tokens": tokens}
    return DynamicItemDataset(entries, output_keys=["id", "sig", "words", "tokens"])
