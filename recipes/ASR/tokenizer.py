"""Trains the recipe's SentencePiece model, for characters and for larger units alike."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece

# The YAML files give the first three to the losses and searchers. CTC's blank doubles as padding.
SPECIAL_IDS: dict[str, Any] = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
TOKEN_TYPES = ("char", "bpe", "unigram")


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
    path.write_bytes(model)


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
        normalization_rule_name="identity",
        add_dummy_prefix=token_type != "char",  # It would cost a short word one more CTC frame.
        minloglevel=2,
        **SPECIAL_IDS,
    )
    return model.getvalue()
