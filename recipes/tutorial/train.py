"""A Branchformer recipe that uses SpeechBrain alone. Under python, its first validation fails.

docs/tutorial.md goes from there to transcripts.
"""

import sys
from typing import Any

import speechbrain as sb
import torch
from hyperpyyaml import load_hyperpyyaml
from speechbrain.decoders import ctc_greedy_decode
from speechbrain.tokenizers.SentencePiece import SentencePiece
from speechbrain.utils.metric_stats import ErrorRateStats


class ASR(sb.Brain):
    def compute_forward(self, batch: Any, stage: sb.Stage) -> torch.Tensor:
        wavs, lengths = batch.to(self.device).sig
        feats = self.modules.normalize(self.hparams.compute_features(wavs), lengths)
        states = self.modules.Transformer.encode(self.modules.CNN(feats), lengths)
        return self.modules.ctc_lin(states).log_softmax(-1)

    def compute_objectives(self, scores: torch.Tensor, batch: Any, stage: sb.Stage) -> torch.Tensor:
        lengths, (tokens, token_lengths) = batch.sig.lengths, batch.tokens
        if stage != sb.Stage.TRAIN:
            found = tokenizer.decode_ids(ctc_greedy_decode(scores, lengths, blank_id=0))
            self.wer.append(batch.id, [t.split() for t in found], [t.split() for t in batch.wrd])
        return sb.nnet.losses.ctc_loss(scores, tokens, lengths, token_lengths, blank_index=0)

    def on_stage_start(self, stage: sb.Stage, epoch: int | None = None) -> None:
        self.wer = ErrorRateStats()

    def on_stage_end(self, stage: sb.Stage, loss: float, epoch: int | None = None) -> None:
        if stage != sb.Stage.TRAIN:
            wer = self.wer.summarize("error_rate")
            print(f"{stage.name.lower()} WER: {wer:.1f}%")
        if stage == sb.Stage.VALID:
            self.checkpointer.save_and_keep_only(meta={"WER": wer}, min_keys=["WER"])


def read(file: str, start: str, stop: str) -> torch.Tensor:
    return sb.dataio.dataio.read_audio({"file": file, "start": int(start), "stop": int(stop)})


def dataset(split: str) -> Any:
    folder = hparams["data_folder"]
    data = sb.dataio.dataset.DynamicItemDataset.from_csv(
        f"{folder}/{split}.csv", {"data_root": folder}
    )
    data.add_dynamic_item(read, ["wav", "start", "stop"], "sig")
    data.add_dynamic_item(lambda text: torch.tensor(tokenizer.encode_as_ids(text)), "wrd", "tokens")
    data.set_output_keys(["id", "sig", "wrd", "tokens"])
    return data if split == "train" else data.filtered_sorted(sort_key="duration")


if __name__ == "__main__":
    hparams_file, run_opts, overrides = sb.parse_arguments(sys.argv[1:])
    if isinstance(run_opts, dict) and not torch.cuda.is_available():
        run_opts["device"] = "cpu"  # Early versions of SpeechBrain assume a GPU.
    with open(hparams_file, encoding="utf-8") as file:
        hparams = load_hyperpyyaml(file, overrides)
    sb.create_experiment_directory(hparams["output_folder"], hparams_file, overrides)
    texts, folder = f"{hparams['data_folder']}/train.csv", hparams["output_folder"]
    tokenizer = SentencePiece(folder, hparams["units"], texts, "wrd", "bpe").sp

    brain = ASR(
        hparams["modules"], hparams["optimizer"], hparams, run_opts, hparams["checkpointer"]
    )
    shuffled, in_order = {"batch_size": 24, "shuffle": True}, {"batch_size": 12}
    brain.fit(
        hparams["epoch_counter"], dataset("train"), dataset("valid"), False, shuffled, in_order
    )
    brain.evaluate(dataset("test"), min_key="WER", progressbar=False, test_loader_kwargs=in_order)
