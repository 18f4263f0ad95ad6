"""What we rely on inside SpeechBrain, so that a change there fails loudly instead of silently."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType

import speechbrain
import torch

SUPPORTED = "SpeechBrain 1.0.0 to 1.1.x with torch 2.6 or later"

_SEARCH = "change_max_decoding_length forward_step"
_GREEDY_SEARCH = f"{_SEARCH} _get_top_prediction"
_BEAM_SEARCH = f"""{_SEARCH} search_step scorer _set_eos_minus_inf_step _check_eos_threshold
    _compute_scores_and_next_inp_tokens _update_sequences_and_log_probs _get_topk_prediction
    _update_hyps_and_scores_if_eos_token"""

# By class: each private name that we use, which tests/compat/test_upstream.py insists on. Also the
# children and methods that we replace by name, since a new name would leave ours unused in silence.
# A class that does neither needs no entry.
RELIED_ON = {
    "Conv1d": "conv padding_mode skip_transpose unsqueeze",
    "Conv2d": "conv padding_mode skip_transpose unsqueeze swap max_norm",
    "ConvolutionalSpatialGatingUnit": "norm conv activation dropout",
    "ConvBlock": "convs reduce_conv",
    "ConvolutionModule": "layer_norm bottleneck conv after_conv",
    "BranchformerEncoderLayer": "mha_layer",
    "ConformerEncoderLayer": "mha_layer",
    "TransformerEncoderLayer": "self_att",
    "TransformerASR": "custom_src_module encoder decoder",
    "TransformerLM": "encoder",
    "Fbank": "compute_STFT",
    "MFCC": "compute_STFT",
    "STFT": "center",
    "Filterbank": "_amplitude_to_DB",
    "InputNormalization": "_compute_current_stats count glob_mean glob_std",
    "RelPosMHAXL": "rel_shift",
    "StatisticsPooling": "_get_gauss_noise",
    "Pooling1d": "pool_layer pool_axis",
    "Pooling2d": "pool_layer pool_axis",
    "RNN": "rnn",
    "LSTM": "rnn",
    "GRU": "rnn",
    "LiGRU_Layer": "norm bidirectional",
    "SLiGRU_Layer": "norm bidirectional",
    "ECAPA_TDNN": "blocks mfa asp",
    "SEmodule": "conv avg_pool",
    "ContextNetBlock": "Convs reduced_cov",
    **{f"S2S{decoder}GreedySearcher": _GREEDY_SEARCH for decoder in ("Transformer", "RNN")},
    **{f"S2S{decoder}BeamSearcher": _BEAM_SEARCH for decoder in ("Transformer", "RNN")},
    "CTCBeamSearcher": "decode_beams",
    "CTCPrefixBeamSearcher": "decode_beams",
    "CTCScorer": "reset_mem permute_mem ctc_score",
    "TransducerBeamSearcher": "_joint_forward_step",
    "VAD": "_get_audio_info",
    # These are not converted. The code that uses one calls ``check_names``.
    "AddReverb": "_load_rir",
    "CTCPrefixScore": "forward_step prefix_length max_enc_len x",
    "Brain": "_fit_train _fit_valid _should_save_intra_epoch_ckpt _optimizer_step_limit_exceeded",
    "PaddedBatch": "_PaddedBatch__keys _PaddedBatch__length",
    "SaveableDataLoader": "_speechbrain_recovery_skip_to _speechbrain_iterator",
    "LoopedLoader": "step total_steps iterator",
    "Checkpointer": "_list_checkpoint_dirs _construct_checkpoint_objects _save_checkpoint_metafile",
    "DynamicBatchSampler": """_generate_batches _dataset _ex_lengths _batches _batch_ordering _epoch
        _bucket_boundaries _bucket_lens _drop_last _max_batch_ex _max_batch_length _seed
        _shuffle_ex""",
}


def explain(change: str) -> str:
    """A message for an upstream ``change`` that names the supported and installed versions."""
    return (
        f"{change}. robust_sb supports {SUPPORTED}, and this is SpeechBrain "
        f"{speechbrain.__version__} with torch {torch.__version__}. Install a supported version, "
        "or upgrade robust_sb."
    )


@contextmanager
def explaining_imports() -> Iterator[None]:
    """Name the versions if a module or class that we build on is gone."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(explain(f"Something that we build on is missing ({error})")) from error


def check_names(*classes: type) -> None:
    """Raise ``RuntimeError`` if one of these stock classes has lost a name in ``RELIED_ON``."""
    for stock in classes:
        _require(stock, RELIED_ON[stock.__name__])


@cache
def check_class(stock: type, robust: type) -> None:
    """Raise ``RuntimeError`` if ``stock`` is no longer what ``robust`` was written against."""
    if robust.__name__ in RELIED_ON:  # SpeechBrain 1.0.0 spells one of its own differently.
        _require(stock, RELIED_ON[robust.__name__])
    if issubclass(stock, torch.nn.Module) and stock.forward is not torch.nn.Module.forward:
        ours = inspect.signature(robust.forward).parameters  # type: ignore[attr-defined]
        added = [p for p in inspect.signature(stock.forward).parameters if p not in ours]
        if added and "kwargs" not in ours:
            raise RuntimeError(
                explain(f"SpeechBrain's {stock.__name__}.forward now takes {', '.join(added)}")
            )


def names_in(stock: type) -> set[str]:
    """The attributes that the methods of ``stock`` set, and its members.

    A private member counts only while a method still uses it, or ours would override it in vain.
    """
    members: set[str] = set()
    stored: set[str] = set()
    used: set[str] = set()
    for kind in stock.__mro__:
        if kind is object or kind.__module__.startswith("torch."):
            continue
        members.update(vars(kind))
        for method in filter(inspect.isfunction, vars(kind).values()):
            code = inspect.unwrap(method).__code__
            stored.update(_stored_by(code))
            used.update(code.co_names)
    return stored | {name for name in members if name in used or not name.startswith("_")}


@cache
def _stored_by(code: CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"]


def _require(stock: type, names: str) -> None:
    known = names_in(stock)
    if missing := ", ".join(name for name in names.split() if name not in known):
        raise RuntimeError(explain(f"SpeechBrain's {stock.__name__} no longer has {missing}"))
