"""Scripts that something goes wrong for."""

import os
import signal

import speechbrain as sb
import torch
from kit import PAIRS, TRAIN, Recipe, build, data, finish, fit, network, note, start
from kit import train_and_test as run


class Counting(Recipe):
    def fit_batch(self, batch):
        loss = super().fit_batch(batch)
        note("trained.txt", self.epoch, *batch.id)
        return loss


def lists_its_batches():
    brain = build(Counting, epochs=2, ckpt_interval_steps=int(os.environ.get("STEPS", 0)))
    fit(brain, data(6), batch_size=int(os.environ.get("BATCH", 2)))
    finish(brain)


def dies_in_its_first_save():
    def save(part, path):
        if os.environ.get("KILL") == "SAVE" and path.suffix == ".ckpt":
            os.kill(os.getpid(), signal.SIGKILL)
        torch.save(part.state_dict(), path)

    brain = build(Counting, epochs=2)
    brain.checkpointer.custom_save_hooks["model"] = save
    fit(brain)
    finish(brain)


def crops_at_random():
    class Own(Recipe):
        def inputs(self, batch, stage):
            for size in batch.samples.tolist():
                torch.randint(size - 8, ())
            return batch.sig.data

    rows = data(6, samples=lambda size: size)
    order = [[1, 2], [0, 4], [3, 5]]  # The clip of 8 is in neither the shortest nor the longest.
    brain = build(Own)
    brain.fit(brain.hparams.epoch_counter, rows, train_loader_kwargs={"batch_sampler": order})


def is_length_aware_by_its_classes():
    from robust_sb.nnet.pooling import StatisticsPooling

    class Own(Recipe):
        def on_stage_start(self, stage, epoch=None):
            note("aware.txt", self.modules.model[1].length_aware)

    model = network(StatisticsPooling(return_std=False))
    model[1].length_aware = True
    fit(build(Own, model, epochs=1))


def runs_in_two_processes():
    class Own(Counting):
        def fit_batch(self, batch):
            self.seen = [*getattr(self, "seen", ()), *batch.id]
            return super().fit_batch(batch)

        def on_stage_end(self, stage, loss, epoch=None):
            if stage == TRAIN:
                note(f"seen{os.environ['RANK']}.txt", epoch, self.seen[-4:])
            super().on_stage_end(stage, loss, epoch)

    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", os.environ["STORE"], world_size=2, rank=rank)
    brain = build(Own, epochs=2, distributed_backend="gloo")
    fit(brain, data(8))
    torch.save(brain.modules.state_dict(), f"rank{os.environ['RANK']}.pt")


def has_a_plain_loop():
    brain = build()
    brain.on_fit_start()
    for batch in sb.dataio.dataloader.make_dataloader(data(), **PAIRS):
        brain.fit_batch(batch)
        note("trained.txt", *batch.id)


def is_ordinary():
    run()


if __name__ == "__main__":
    start(globals())
