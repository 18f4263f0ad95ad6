"""The recipe's Brain: losses, decoding, scores and checkpoints."""

from collections import defaultdict
from typing import Any

import speechbrain as sb
import torch
import torch.distributed as dist
from speechbrain.decoders import ctc_greedy_decode
from speechbrain.utils.distributed import if_main_process
from torch import Tensor
from torch.nn.functional import pad

from model import Outputs
from oddities import find_oddities, log_ids
from robust_sb.core.lengths import to_lengths, to_num_frames
from robust_sb.running.resuming import ResumableMixin
from scoring import score


class ASR(ResumableMixin, sb.Brain):
    """Trains CTC alone, or jointly with an attention decoder if the YAML has ``seq_lin``.

    After validation or test, ``results`` maps each ID to its reference and hypothesis, and ``wer``
    holds their scores. Both cover all processes.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.recognizer = self.modules["recognizer"]  # Stays unwrapped under DDP.
        self.is_joint = self.recognizer.seq_lin is not None
        self.surveyed: set[sb.Stage] = set()
        self.on_stage_start(sb.Stage.TRAIN)

    def compute_forward(self, batch: Any, stage: sb.Stage) -> Outputs:
        batch = batch.to(self.device)
        wavs, lengths = batch.sig
        # DataParallel's replicas would each draw a speed, and give outputs of different sizes.
        if stage == sb.Stage.TRAIN and self.hparams.augment and wavs.size(1):
            with torch.autocast(wavs.device.type, enabled=False):  # bf16 would add audible noise.
                wavs = self.hparams.speed_perturb(wavs)
        tokens_bos = None
        if self.is_joint:
            tokens_bos = pad(batch.tokens.data, (1, 0), value=self.hparams.bos_index)
        # Ranks evaluate different numbers of batches, so they must not meet in DDP's forward.
        network = self.modules["recognizer"] if stage == sb.Stage.TRAIN else self.recognizer
        return network(wavs, lengths, tokens_bos, self.hparams.epoch_counter.current)

    def compute_objectives(self, outputs: Outputs, batch: Any, stage: sb.Stage) -> Tensor:
        tokens, token_lengths = batch.tokens
        loss = self.hparams.ctc_cost(outputs.ctc, tokens, outputs.lengths, token_lengths)
        if self.is_joint:
            counts = to_num_frames(token_lengths, tokens.size(1), len(tokens))
            tokens_eos = pad(tokens, (0, 1)).scatter(1, counts[:, None], self.hparams.eos_index)
            eos_lengths = to_lengths(counts + 1, tokens_eos.size(1))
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
        """Transcribe by beam search in a joint model, else by greedy CTC."""
        if self.is_joint:
            search = (
                self.hparams.test_search if stage == sb.Stage.TEST else self.hparams.valid_search
            )
            hypotheses = search(outputs.encoded, outputs.lengths)[0]
        else:
            hypotheses = ctc_greedy_decode(outputs.ctc, outputs.lengths, self.hparams.blank_index)
        return [self.hparams.tokenizer.decode_ids(tokens) for tokens in hypotheses]

    def on_fit_batch_start(self, batch: Any, should_step: bool) -> None:
        # The rate follows from the place in the run alone, so a restart has no schedule to restore.
        counter = self.hparams.epoch_counter
        epochs_done = counter.current - 1 + (self.step - 0.5) / len(self.hparams.train_loader)
        for group in self.optimizer.param_groups:
            group["lr"] = float(self.hparams.lr_schedule(epochs_done / counter.limit))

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
                meta={"WER": stats["WER"], "epoch": epoch}, min_keys=["WER"], num_to_keep=2
            )
        else:
            loaded = {"epoch loaded": self.hparams.epoch_counter.current}
            self.hparams.train_logger.log_stats(loaded, test_stats=stats)
            if if_main_process():
                with open(self.hparams.wer_file, "w", encoding="utf-8") as file:
                    self.wer.write_stats(file)

    def _count_left_out(self, stage: sb.Stage) -> dict[str, int]:
        """Bring every process's bad utterances into the main one's log."""
        everywhere = _gather(self.left_out[stage])
        if if_main_process():
            for name, reason in (item for part in everywhere for item in part.items()):
                self.leave_out(name, reason, stage)
        return {"left out": len(self.left_out[stage])} if self.left_out[stage] else {}

    def _score(self, loss: float) -> dict[str, Any]:
        parts = _gather((self.results, loss))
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
        frames = to_num_frames(outputs.lengths, outputs.ctc.size(1), len(batch)).tolist()
        rows = zip(batch.id, _unpad(*batch.sig), frames, _unpad(*batch.tokens), strict=True)
        for name, wav, num_frames, tokens in rows:
            if kinds := find_oddities(wav, num_frames, tokens.tolist()):
                self.oddities[name] = kinds

    def _report_oddities(self, stage: sb.Stage) -> None:
        by_kind = defaultdict(set)
        for oddities in _gather(self.oddities):
            for name, kinds in oddities.items():
                for kind in kinds:
                    by_kind[kind].add(name)
        for kind, names in sorted(by_kind.items()):
            log_ids(f"{stage.name.lower()}: {kind}", names)
        self.surveyed.add(stage)


def _gather(mine: Any) -> list[Any]:
    """What each process holds, by rank."""
    if not dist.is_initialized():
        return [mine]
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, mine)
    return parts


def _unpad(data: Tensor, lengths: Tensor) -> list[Tensor]:
    counts = to_num_frames(lengths, data.size(1), len(data)).tolist()
    return [row[:count] for row, count in zip(data, counts, strict=True)]
