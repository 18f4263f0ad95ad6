"""Tiny random models with the real strides, and the folders from which SpeechBrain loads them."""

import importlib.util
import json

import pytest
import speechbrain
import torch
from torch.testing import assert_close

from robust_sb.swap.registry import PRETRAINED

transformers = pytest.importorskip("transformers")

OLD_PATH = "lobes.models.huggingface_transformers"
PATH = (
    "integrations.huggingface" if importlib.util.find_spec("speechbrain.integrations") else OLD_PATH
)
SIZES = (4000, 2777, 720, 400, 399, 1)
SPECIAL = "endoftext startoftranscript en translate transcribe startoflm startofprev nocaptions"


def model(name, norm="group", **options):
    """A transformers model by its class name, in eval mode, with nothing random but its weights."""
    kind = getattr(transformers, name)
    drops = "hidden_dropout attention_dropout activation_dropout final_dropout layerdrop"
    settings = {
        **dict.fromkeys(drops.split(), 0.0),
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "conv_dim": (6, 6, 6),
        "conv_kernel": (10, 7, 10),
        "conv_stride": (5, 8, 8),  # As in the real ones, a window of 400 samples every 320.
        "conv_bias": norm == "layer",
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
        "feat_extract_norm": norm,
        "do_stable_layer_norm": norm == "layer",
        "vocab_size": 5,
    }
    return redrawn(kind(kind.config_class(**settings | options)))


def redrawn(module):
    """Biases start at zero and gains at one, which would hide mistakes."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    return module.eval()


FIRST_RELEASE = speechbrain.__version__ == "1.0.0"
needs_whisper = pytest.mark.skipif(FIRST_RELEASE, reason="Its Whisper has an earlier design.")
# SpeechBrain 1.0.0 knows no safetensors, and transformers 5 writes nothing else.
FORMAT = {"safe_serialization": False} if transformers.__version__.startswith("4.") else {}


def saved(folder, name="Wav2Vec2Model", norm="group", **options):
    model(name, norm, **options).save_pretrained(folder, **FORMAT)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=True).save_pretrained(folder)
    return str(folder)


def saved_whisper(folder):
    special = [f"<|{name}|>" for name in [*SPECIAL.split(), "notimestamps"]]
    vocabulary = {token: i for i, token in enumerate(["Ġ", "-", "'", *"abcde", *special])}
    end = vocabulary["<|endoftext|>"]
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        **{f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), end),
        decoder_start_token_id=end + 1,
        vocab_size=len(vocabulary),
        d_model=8,
        num_mel_bins=8,
    )
    redrawn(transformers.WhisperModel(config)).save_pretrained(folder, **FORMAT)
    transformers.WhisperFeatureExtractor(feature_size=8).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"additional_special_tokens": special[1:]})
    )
    return str(folder)


def batch(sizes=SIZES, fill=0.0):
    """Noise with an offset, padded with ``fill``, and its relative lengths."""
    random = torch.Generator().manual_seed(0)
    rows = [0.3 + torch.randn(size, generator=random) for size in sizes]
    x = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)
    return x, torch.tensor(sizes) / max(sizes)


def mask(sizes=SIZES):
    return (torch.arange(max(sizes)) < torch.tensor(sizes).unsqueeze(1)).long()


def assert_rows_equal(y, alone, x, sizes=SIZES):
    """Each row of ``y``, which ends in ``[batch, time, features]``, is what ``alone`` gives it."""
    for row, size in enumerate(sizes):
        if size >= 400:
            expected = alone(x[row : row + 1, :size])
            own = y[..., row : row + 1, : expected.size(-2), :]
            assert_close(own, expected, rtol=0, atol=1e-4)


def wrapper(package, name, source, **options):
    """SpeechBrain's wrapper called ``name``, or ours, in eval mode."""
    module = importlib.import_module(f"{package}.{PATH}.{PRETRAINED[name]}")
    return getattr(module, name)(source, source, **options).eval()


def with_lora(module):
    adapters = pytest.importorskip("speechbrain.nnet.adapters")
    settings = {"all_linear": True, "adapter_kwargs": {"rank": 2}}
    torch.manual_seed(0)
    return redrawn(adapters.AdaptedModel(module, adapters.LoRA, **settings))
