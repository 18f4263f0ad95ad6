"""A small CTC recipe that knows nothing of robust_sb, with the habits of SpeechBrain's own."""

import json
import sys
from pathlib import Path

import speechbrain as sb
import torch
from hyperpyyaml import load_hyperpyyaml
from tones import make_dataset


class Tones(sb.Brain):
    def compute_forward(self, batch, stage):
        wavs, lengths = batch.to(self.device).sig
        if stage == sb.Stage.TRAIN:
            wavs, lengths = self.hparams.augment(wavs, lengths)
        feats = self.modules.normalize(self.hparams.compute_features(wavs), lengths)
        states = self.modules.encoder(self.modules.CNN(feats).flatten(2))
        return self.modules.output(states).log_softmax(-1), lengths

    def compute_objectives(self, predictions, batch, stage):
        log_probs, lengths = predictions
        tokens, token_lengths = batch.tokens
        if stage == sb.Stage.TRAIN:
            tokens, token_lengths = self.hparams.augment.replicate_multiple_labels(*batch.tokens)
        elif self.hparams.epoch_counter.current % self.hparams.valid_search_interval == 0:
            hyps = sb.decoders.ctc_greedy_decode(log_probs, lengths, blank_id=0)
            self.wer_metric.append(batch.id, hyps, batch.words)
            self.hyps.update(zip(batch.id, hyps, strict=True))
        return self.hparams.ctc_cost(log_probs, tokens, lengths, token_lengths)

    def on_stage_start(self, stage, epoch=None):
        self.wer_metric, self.hyps = sb.utils.metric_stats.ErrorRateStats(), {}

    def on_stage_end(self, stage, stage_loss, epoch=None):
        folder = Path(self.hparams.output_folder)
        if stage == sb.Stage.TRAIN:
            torch.save(
                self.hparams.model.state_dict(), folder / f"rank{getattr(self, 'rank', 0)}.pt"
            )
            return
        if self.hparams.exit_status:
            sys.exit(self.hparams.exit_status)
        (folder / f"{stage.name}.json").write_text(json.dumps([stage_loss, self.hyps]))
        self.checkpointer.save_and_keep_only(meta={"loss": stage_loss}, min_keys=["loss"])


if __name__ == "__main__":
    hparams_file, run_opts, overrides = sb.parse_arguments(sys.argv[1:])
    sb.utils.distributed.ddp_init_group(run_opts)
    with open(hparams_file, encoding="utf-8") as file:
        hparams = load_hyperpyyaml(file, overrides)
    sb.create_experiment_directory(hparams["output_folder"], hparams_file, overrides)
    Path(hparams["output_folder"], "labels.txt").write_text("1 2 3")
    print("A recipe may print.")

    train, valid = (make_dataset(hparams[f"{split}_samples"]) for split in ("train", "valid"))
    brain = Tones(hparams["modules"], hparams["Adam"], hparams, run_opts, hparams["checkpointer"])
    options = hparams["valid_loader"]
    brain.fit(hparams["epoch_counter"], train, valid, False, hparams["train_loader"], options)
    brain.evaluate(valid, min_key="loss", test_loader_kwargs=options)
