"""Every audio model of the installed transformers that takes a mask, shrunk by rule."""

import inspect
import re
from contextlib import suppress
from pathlib import Path

import torch

from tests.integrations.tiny import redrawn, transformers

FRAMES = (120, 50, 77), (120, 48, 80)  # Some take only multiples of their stride.
# The base models of these families do not begin with audio.
WITH_TEXT = [
    "SpeechT5ForSpeechToText",
    "SeamlessM4TForSpeechToText",
    "SeamlessM4Tv2ForSpeechToText",
]
INPUTS = "input_values", "input_features"
MASKS = "attention_mask", "padding_mask", "input_features_mask"
WIDTH = re.compile(
    r"hidden|d_model|dim(ension)?s?$|intermediate|ffn|channels|filters|codebook_size|embed.*size"
    r"|width|proj.*size|latent"
)
KEPT = re.compile(
    r"mel|input_(feat|dim|chan|size)|feature_projection_input|dropout|position|audio_ch"
)


def shrunk(config, width):
    settings = {}
    for name, value in config.to_dict().items():
        if isinstance(inner := getattr(config, name, None), transformers.PretrainedConfig):
            value = shrunk(inner, width)
        elif KEPT.search(name) or isinstance(value, bool):
            pass
        elif name == "layer_types" and value:
            value = value[:1]
        elif name == "per_layer_config":
            continue
        elif isinstance(value, int) and re.search(r"layers$", name) and "conv" not in name:
            value = value if "extract" in name else min(value, 1)
        elif isinstance(value, int) and re.search(
            r"heads$|embedding_groups$|upsample_groups$", name
        ):
            value = min(value, 2)
        elif name == "target_bandwidths":
            value = value[:1]
        elif name == "num_quantizers":
            value = min(value, 2)
        elif isinstance(value, int) and "head_dim" in name:
            value = width // 2
        elif name == "vocab_size" and (value or 0) > 100_000:
            value = 100
        elif isinstance(value, int) and WIDTH.search(name):
            value = min(value, width)
        elif isinstance(value, list | tuple) and WIDTH.search(name):
            value = [min(each, width) if isinstance(each, int) else each for each in value]
        settings[name] = value
    return type(config)(**settings)


def names():
    """By the source, since importing every model of transformers takes a minute."""
    auto = transformers.models.auto
    root = Path(transformers.__file__).parent / "models"
    found = []
    for family, name in auto.modeling_auto.MODEL_MAPPING_NAMES.items():
        module = auto.configuration_auto.model_type_to_module_name(family)
        text = "".join(file.read_text("utf-8") for file in root.glob(f"{module}/modeling_*.py"))
        if f"class {name}(" in text and re.search(
            r'main_input_name.* = "input_(values|feat)', text
        ):
            found.append(name)
    kinds = (getattr(transformers, name, None) for name in sorted({*found, *WITH_TEXT}))
    return [kind.__name__ for kind in kinds if kind and methods_of(kind)]


def methods_of(kind):
    """Those that take audio first, and a mask."""
    found = [name for name in ("forward", "encode") if hasattr(kind, name)]
    return [name for name in found if arguments_of(getattr(kind, name).__get__(object()))]


def arguments_of(function):
    """The names of the audio and of its mask, if it takes both and the audio comes first."""
    first, *rest = inspect.signature(function).parameters
    masks = [name for name in rest if name in MASKS]
    return (first, masks[0]) if first in INPUTS and masks else None


def build(name):
    """In the least width that its checks allow."""
    kind = getattr(transformers, name)
    for width in 16, 32, 64:
        with suppress(Exception):
            config = shrunk(kind.config_class(), width)
            with torch.device("meta"):
                size = sum(p.numel() for p in kind(config).parameters())
            if size < 5_000_000:
                torch.manual_seed(0)
                model = kind(config)
                for key, buffer in model.named_buffers():  # Codebooks start as zeros.
                    if "codebook.embed" in key:
                        buffer.normal_()
                return redrawn(model)
    raise ValueError("it cannot be built tiny")


def shapes(model, audio):
    """Shapes that the model may take, as the frame's shape, the time axis and the rows' sizes."""
    if audio == "input_values":
        yield (), 1, (9000, 5000, 6100)
        yield (1,), 2, (9000, 5000, 6100)
    configs = [model.config, *(c for c in vars(model.config).values() if hasattr(c, "to_dict"))]
    sizes = [
        v for c in configs for k, v in c.to_dict().items() if KEPT.search(k) and type(v) is int
    ]
    for width in dict.fromkeys([*(n for n in sizes if 1 < n < 2000), 80, 128, 160, 320, 560, 1923]):
        yield from (((width,), dim, sizes) for sizes in FRAMES for dim in (1, 2))


def example(model, function):
    """A padded batch on which stock runs, its mask, its time axis and the rows' sizes."""
    audio, mask_name = arguments_of(function)
    extra, errors = {}, []
    if "decoder_input_ids" in inspect.signature(function).parameters:
        extra["decoder_input_ids"] = torch.tensor([[1, 2]])
    for frame, dim, sizes in shapes(model, audio):
        mask = (torch.arange(sizes[0]) < torch.tensor(sizes)[:, None]).long()
        x = torch.randn(len(sizes), sizes[0], *frame) * mask.view(*mask.shape, *[1] * len(frame))

        def call(function, x, mask):
            given = {key: value.expand(len(x), -1) for key, value in extra.items()}
            return function(x, **{mask_name: mask}, **given)

        x = x.movedim(1, dim).contiguous()
        for each in mask, mask.bool():
            try:
                call(function, x, each)
                call(function, x[1:2].narrow(dim, 0, sizes[1]), each[1:2, : sizes[1]])
            except Exception as error:
                errors.append(f"{list(x.shape)}: {error!r}"[:150])
            else:
                return call, x, each, dim, sizes
    raise ValueError(f"no padded input runs: {errors}")
