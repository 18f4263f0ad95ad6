"""Trains and loads the recipe's SentencePiece model, for characters and for larger units alike."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import sentencepiece

# The YAML files give the first three to the losses and searchers. CTC's blank doubles as padding.
SPECIAL_IDS: dict[str, Any] = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
TOKEN_TYPES = ("char", "bpe", "unigram")
NORMALIZER = "identity"


def train_tokenizer(texts: Sequence[str], path: Path, token_type: str, size: int) -> None:
    """Write a model of exactly ``size`` units to ``path``."""
    if token_type not in TOKEN_TYPES:
        raise ValueError(f"token_type must be one of {TOKEN_TYPES}, not {token_type!r}.")
    texts = [" ".join(text.split()) for text in texts if text.strip()]
    if not texts:
        raise ValueError("Every training transcript is empty. Check text_key and train_csv.")
    needed = len(set("".join(texts)) | {" "}) + len(SPECIAL_IDS)
    if size < needed:
        raise ValueError(
            f"output_neurons is {size}, but the training text's characters and the special units "
            f"need {needed}. Raise it."
        )
    model = _train(texts, token_type, size, spare=0)
    # A small text yields fewer units than the network has outputs. The rest decode to nothing.
    spare = size - len(sentencepiece.SentencePieceProcessor(model_proto=model))
    if spare:
        model = _train(texts, token_type, size, spare)
    with open(path, "wb") as file:
        file.write(model)
        file.flush()
        os.fsync(file.fileno())  # Every checkpoint depends on it.


def load_tokenizer(path: Path) -> sentencepiece.SentencePieceProcessor:
    """Read what ``train_tokenizer`` wrote, or raise ``ValueError`` if the file is not whole."""
    model = path.read_bytes()
    # The normaliser's name is in the last field. A file cut between two fields would still parse.
    if NORMALIZER.encode() in model[-64:]:
        with suppress(RuntimeError):
            return sentencepiece.SentencePieceProcessor(model_proto=model)
    raise ValueError(
        f"{path} is cut short or damaged, and the checkpoints were trained on its units. Restore "
        "it from a backup or from tokenizer.ckpt in this run's pretrained folder. Failing that, "
        "start the same command with another --output_folder, and copy the file that it writes."
    )


def _train(texts: Sequence[str], token_type: str, size: int, spare: int) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type=token_type,
        vocab_size=size,
        hard_vocab_limit=False,
        control_symbols=[f"<spare{index}>" for index in range(spare)],
        character_coverage=1.0,
        max_sentence_length=1 << 30,
        normalization_rule_name=NORMALIZER,
        add_dummy_prefix=token_type != "char",  # It would cost a short word one more CTC frame.
        minloglevel=2,
        **SPECIAL_IDS,
    )
    return model.getvalue()
