"""The recipe's Brain: losses, decoding, scores and checkpoints."""

import logging
from collections import defaultdict
from itertools import starmap
from typing import Any

import speechbrain as sb
import torch
from speechbrain.decoders import ctc_greedy_decode
from speechbrain.utils.checkpoints import average_checkpoints
from speechbrain.utils.distributed import if_main_process
from torch import Tensor

from model import Outputs
from muon import Muon, hidden_matrices
from oddities import find_oddities, log_ids
from robust_sb.augment.silence import TrailingSilence
from robust_sb.dataio.batch import unpad
from robust_sb.running.resuming import ResumableMixin
from robust_sb.running.sharding import gather
from scoring import score

logger = logging.getLogger(__name__)


class ASR(ResumableMixin, sb.Brain):
    """Trains CTC alone, or jointly with an attention decoder if the YAML has ``seq_lin``.

    After validation or test, ``results`` maps each ID to its reference and hypothesis, and ``wer``
    holds their scores. Both cover all processes.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.recognizer = self.modules["recognizer"]  # Stays unwrapped under DDP.
        self.is_joint = self.recognizer.seq_lin is not None
        self.averaged = getattr(self.hparams, "avg_checkpoints", 1)
        self.surveyed: set[sb.Stage] = set()
        self.on_stage_start(sb.Stage.TRAIN)

    def init_optimizers(self) -> None:
        with_muon = bool(getattr(self.hparams, "muon", False))
        newest = self.checkpointer.find_checkpoint()
        if newest is not None and ("muon" in newest.paramfiles) != with_muon:
            raise ValueError(
                f"The checkpoints were trained with muon: {not with_muon}. Go back to that, or "
                "start a new run in another --output_folder."
            )
        if not with_muon:
            super().init_optimizers()
            return
        matrices = hidden_matrices(self.recognizer.Transformer)
        taken = set(matrices)
        self.optimizer = self.opt_class([p for p in self.modules.parameters() if p not in taken])
        muon = Muon(matrices, self.hparams.lr, self.hparams.weight_decay)
        self.optimizers_dict = {"optimizer": self.optimizer, "muon": muon}
        self.checkpointer.add_recoverables(self.optimizers_dict)

    def compute_forward(self, batch: Any, stage: sb.Stage) -> Outputs:
        batch = batch.to(self.device)
        wavs, lengths = batch.sig
        # DataParallel's replicas would each draw a speed, and give outputs of different sizes.
        if stage == sb.Stage.TRAIN and self.hparams.augment and wavs.size(1):
            with torch.autocast(wavs.device.type, enabled=False):  # bf16 would add audible noise.
                wavs = self.hparams.speed_perturb(wavs)
            if max_silence := getattr(self.hparams, "max_silence", 0):
                wavs, lengths = TrailingSilence(max_silence)(wavs, lengths)
        tokens_bos = batch.tokens_bos.data if self.is_joint else None
        # Ranks evaluate different numbers of batches, so they must not meet in DDP's forward.
        network = self.modules["recognizer"] if stage == sb.Stage.TRAIN else self.recognizer
        return network(wavs, lengths, tokens_bos, self.hparams.epoch_counter.current)

    def compute_objectives(self, outputs: Outputs, batch: Any, stage: sb.Stage) -> Tensor:
        tokens, token_lengths = batch.tokens
        loss = self.hparams.ctc_cost(outputs.ctc, tokens, outputs.lengths, token_lengths)
        if self.is_joint:
            tokens_eos, eos_lengths = batch.tokens_eos
            seq_loss = self.hparams.seq_cost(outputs.seq, tokens_eos, length=eos_lengths)
            loss = self.hparams.ctc_weight * loss + (1 - self.hparams.ctc_weight) * seq_loss
        if stage not in self.surveyed:
            self._survey(batch, outputs)
        if stage != sb.Stage.TRAIN:
            hypotheses = self.decode(outputs, stage)
            rows = zip(batch.id, batch.reference, hypotheses, strict=True)
            results = {name: texts for name, *texts in rows}
            self.results |= results
            score(results, self.wer)
        return loss

    def decode(self, outputs: Outputs, stage: sb.Stage) -> list[str]:
        """Transcribe by beam search where a joint model's turn has come, else by greedy CTC."""
        interval = getattr(self.hparams, "valid_search_interval", 1)
        if self.is_joint and stage == sb.Stage.TEST:
            hypotheses = self.hparams.test_search(outputs.encoded, outputs.lengths)[0]
        elif self.is_joint and self.hparams.epoch_counter.current % interval == 0:
            hypotheses = self.hparams.valid_search(outputs.encoded, outputs.lengths)[0]
        else:
            hypotheses = ctc_greedy_decode(outputs.ctc, outputs.lengths, self.hparams.blank_index)
        return [self.hparams.tokenizer.decode_ids(tokens) for tokens in hypotheses]

    def optimizers_step(self) -> None:
        # The rate follows from the place in the run alone, so a restart has no schedule to restore.
        # It is set here because SpeechBrain 1.0.0 never calls on_fit_batch_start.
        counter = self.hparams.epoch_counter
        epochs_done = counter.current - 1 + (self.step - 0.5) / len(self.hparams.train_loader)
        rate = float(self.hparams.lr_schedule(epochs_done / counter.limit))
        for optimizer in self.optimizers_dict.values():
            for group in optimizer.param_groups:
                group["lr"] = rate
        super().optimizers_step()

    def on_evaluate_start(self, max_key: str | None = None, min_key: str | None = None) -> None:
        super().on_evaluate_start(max_key, min_key)
        if self.averaged > 1:
            best = self.checkpointer.find_checkpoints(
                max_key=max_key, min_key=min_key, max_num_checkpoints=self.averaged
            )
            self.hparams.model.load_state_dict(average_checkpoints(best, "model"))
            logger.info("Averaged epochs %s.", sorted(c.meta.get("epoch", 0) for c in best))

    def on_stage_start(self, stage: sb.Stage, epoch: int | None = None) -> None:
        self.results: dict[str, list[str]] = {}
        self.wer = score({})
        self.oddities: dict[str, list[str]] = {}

    def on_stage_end(self, stage: sb.Stage, stage_loss: float, epoch: int | None = None) -> None:
        if stage not in self.surveyed:
            self._report_oddities(stage)
        left_out = self._count_left_out(stage)
        if stage == sb.Stage.TRAIN:
            self.train_stats = {"loss": stage_loss, **left_out}
            return
        stats = self._score(stage_loss) | left_out
        if stage == sb.Stage.VALID:
            stats["filtered"] = self.hparams.valid_filter.num_dropped
            progress = {"epoch": epoch, "lr": self.optimizer.param_groups[0]["lr"]}
            self.hparams.train_logger.log_stats(progress, self.train_stats, valid_stats=stats)
            self.checkpointer.save_and_keep_only(
                meta={"WER": stats["WER"], "epoch": epoch},
                min_keys=["WER"],
                num_to_keep=max(self.averaged, 2),
                verbosity=logging.DEBUG,
            )
        else:
            loaded = {"epoch loaded": self.hparams.epoch_counter.current}
            self.hparams.train_logger.log_stats(loaded, test_stats=stats)
            if if_main_process():
                with open(self.hparams.wer_file, "w", encoding="utf-8") as file:
                    self.wer.write_stats(file)

    def _count_left_out(self, stage: sb.Stage) -> dict[str, int]:
        """Bring every process's bad utterances into the main one's log."""
        everywhere = gather(self.left_out[stage])
        if if_main_process():
            for name, reason in (item for part in everywhere for item in part.items()):
                self.leave_out(name, reason, stage)
        return {"left out": len(self.left_out[stage])} if self.left_out[stage] else {}

    def _score(self, loss: float) -> dict[str, Any]:
        parts = gather((self.results, loss))
        self.results = dict(sorted(item for results, _ in parts for item in results.items()))
        if not self.results:
            raise ValueError("Every utterance to be scored has bad audio. The log names them.")
        self.wer = score(self.results)
        return {
            "loss": sum(loss * len(results) for results, loss in parts) / len(self.results),
            "WER": self.wer.summarize("error_rate"),
            "scored": len(self.results),
        }

    def _survey(self, batch: Any, outputs: Outputs) -> None:
        padded = batch.sig, (outputs.ctc, outputs.lengths), batch.tokens
        for name, wav, frames, tokens in zip(batch.id, *starmap(unpad, padded), strict=True):
            if kinds := find_oddities(wav, len(frames), tokens.tolist()):
                self.oddities[name] = kinds

    def _report_oddities(self, stage: sb.Stage) -> None:
        by_kind = defaultdict(set)
        for oddities in gather(self.oddities):
            for name, kinds in oddities.items():
                for kind in kinds:
                    by_kind[kind].add(name)
        for kind, names in sorted(by_kind.items()):
            log_ids(f"{stage.name.lower()}: {kind}", names)
        self.surveyed.add(stage)
