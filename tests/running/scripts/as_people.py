"""Scripts in the styles of people's own."""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from kit import PAIRS, TEST, TRAIN, VALID, Recipe, build, data, finish, fit, network, note, start
from kit import train_and_test as run
from speechbrain.dataio.batch import PaddedBatch
from speechbrain.dataio.dataloader import make_dataloader
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

HISTORY = []


def saves_only_when_it_improves():
    class Own(Recipe):
        def validated(self, meta, epoch):
            best = self.checkpointer.find_checkpoint(min_key="error")
            if best is None or meta["error"] < best.meta["error"]:
                self.checkpointer.save_checkpoint(meta=meta)

    fit(brain := build(Own))
    finish(brain)


def trains_three_folds_in_one_folder_and_never_saves():
    class Own(Recipe):
        def validated(self, meta, epoch):
            pass

    for fold in range(3):
        fit(brain := build(Own), data(4 + fold))
        finish(brain, name=f"fold{fold}.pt")


def has_no_checkpointer():
    class Own(Recipe):
        def validated(self, meta, epoch):
            torch.save(self.modules.state_dict(), f"epoch{epoch}.pt")

    fit(brain := build(Own, folder=None))
    finish(brain)


def has_no_validation():
    class Own(Recipe):
        def trained(self, loss, epoch):
            self.checkpointer.save_and_keep_only()

    brain = build(Own)
    brain.fit(brain.hparams.epoch_counter, data(), train_loader_kwargs=PAIRS)
    finish(brain)


def goes_back_to_the_best_epoch():
    class Own(Recipe):
        def validated(self, meta, epoch):
            super().validated(meta, epoch)
            best = self.checkpointer.find_checkpoint(min_key="error")
            self.modules.model.load_state_dict(torch.load(best.paramfiles["model"]))

    run(Own, epochs=4)


def rewrites_its_best_weights_in_half_precision():
    fit(brain := build())
    file = brain.checkpointer.find_checkpoint(min_key="error").paramfiles["model"]
    torch.save({name: weight.half() for name, weight in torch.load(file).items()}, file)
    finish(brain, min_key="error")


def rewrites_and_adds_to_each_checkpoint():
    class Own(Recipe):
        def validated(self, meta, epoch):
            saved = self.checkpointer.save_checkpoint(meta=meta)
            torch.save(self.modules.model.half().state_dict(), saved.paramfiles["model"])
            self.modules.model.float()
            note(saved.path / "notes.txt", len(self.checkpointer.list_checkpoints()))

    run(Own)


def sets_the_learning_rate_when_a_stage_starts():
    class Own(Recipe):
        def on_stage_start(self, stage, epoch=None):
            if stage == TRAIN:
                self.optimizer.param_groups[0]["lr"] = 0.1 / epoch
                self.modules.model[0].requires_grad_(epoch > 2)

    run(Own, epochs=4)


def needs_in_validation_what_training_set():
    class Own(Recipe):
        def compute_objectives(self, predictions, batch, stage):
            if stage == TRAIN:
                self.centre = predictions.detach().mean()
            elif stage == VALID:
                predictions = predictions - self.centre
            return super().compute_objectives(predictions, batch, stage)

    run(Own)


def cannot_validate_an_untrained_model():
    class Own(Recipe):
        def compute_objectives(self, predictions, batch, stage):
            assert stage == TRAIN or not torch.equal(self.modules.model[-1].bias, untrained)
            return super().compute_objectives(predictions, batch, stage)

    untrained = (model := network())[-1].bias.detach().clone()
    run(Own, model)


def needs_workers():
    def worker(size):
        return get_worker_info().id

    class Own(Recipe):
        def die_if_asked(self, stage):
            if stage != TRAIN:  # The worker would outlive it.
                super().die_if_asked(stage)

    fit(brain := build(Own, epochs=1), data(worker=worker), num_workers=1)
    finish(brain)


def wraps_its_loader():
    class Halving:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            for batch in self.loader:
                batch.sig.data.mul_(0.5)
                yield batch

    class Own(Recipe):
        def make_dataloader(self, *args, **kwargs):
            return Halving(super().make_dataloader(*args, **kwargs))

    run(Own)


def has_batches_that_are_tuples():
    class Own(Recipe):
        def inputs(self, batch, stage):
            return batch[0]

    loader = DataLoader(torch.utils.data.TensorDataset(torch.randn(4, 9)), **PAIRS)
    fit(brain := build(Own), loader, loader)
    finish(brain, loader)


def streams_its_data_once():
    class Stream(IterableDataset):
        rows = (data(6)[i] for i in range(6))

        def __iter__(self):
            return self.rows

    fit(brain := build(epochs=1), DataLoader(Stream(), collate_fn=PaddedBatch, **PAIRS))
    finish(brain)


def draws_from_global_generators_and_its_own():
    class Own(Recipe):
        def inputs(self, batch, stage):
            gain = torch.rand(1, generator=mine) + self.hparams.rng.random()
            return batch.sig.data * (gain + random.random() + np.random.rand()) / 2

    mine = torch.Generator().manual_seed(1)
    run(Own, network(torch.nn.Dropout(0.3)), 4, hparams={"rng": np.random.default_rng(1)})


def keeps_its_history_in_a_global():
    class Own(Recipe):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            HISTORY.append(loss.item())

        def validated(self, meta, epoch):
            super().validated(meta | {"recent": HISTORY[-2:]}, epoch)

    run(Own)


def keeps_a_lambda_from_training():
    class Own(Recipe):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.describe = lambda: loss.item()

        def validated(self, meta, epoch):
            super().validated(meta | {"last": self.describe()}, epoch)

    run(Own)


def appends_hypotheses_to_a_file():
    class Own(Recipe):
        def compute_objectives(self, predictions, batch, stage):
            if stage != TRAIN:
                note("hypotheses.txt", stage.name, batch.id, predictions.sum().item())
            return super().compute_objectives(predictions, batch, stage)

    run(Own)


def overrides_fit_and_evaluate_with_other_arguments():
    class Own(Recipe):
        def fit(self, size, *, label):
            super().fit(self.hparams.epoch_counter, data(size), data(), False, PAIRS, dict(PAIRS))
            return f"{label} after {self.epoch} epochs"

        def evaluate(self):
            return {"loss": super().evaluate(data(), min_key="error")}

    brain = build(Own)
    note("results.txt", brain.fit(6, label="done"), brain.evaluate())


def has_private_names_of_its_own():
    class Own(Recipe):
        _prepare = _epoch = _policy = left_out = "mine"

        def _convert(self, x, gain):
            return x * gain

        def inputs(self, batch, stage):
            return self._convert(batch.sig.data, len(self.left_out))

    fit(brain := build(Own))
    note("names.txt", type(brain).__mro__, sorted(vars(brain)))
    finish(brain)


def has_a_loop_of_its_own():
    brain = build()
    brain.on_fit_start()
    for epoch in brain.hparams.epoch_counter:
        for brain.step, batch in enumerate(make_dataloader(data(), **PAIRS), 1):
            brain.fit_batch(batch)
        brain.checkpointer.save_and_keep_only(meta={"epoch": epoch})
    finish(brain)


def counts_epochs_with_a_range():
    class Own(Recipe):
        epoch = 0

        def on_stage_start(self, stage, epoch=None):
            self.epoch = epoch or self.epoch

        def validated(self, meta, epoch):
            pass

    brain = build(Own)
    brain.fit(range(1, 4), data(), data(), train_loader_kwargs=PAIRS)
    finish(brain)


def fits_twice_with_more_epochs():
    fit(brain := build(epochs=2))
    brain.hparams.epoch_counter.limit = 4
    fit(brain, data(6))
    finish(brain, min_key="error")


def ends_training_with_an_exception():
    class Own(Recipe):
        def on_stage_end(self, stage, loss, epoch=None):
            if (stage, epoch) == (VALID, 3):
                raise StopAsyncIteration
            super().on_stage_end(stage, loss, epoch)

    brain = build(Own, epochs=5)
    try:
        fit(brain)
    except StopAsyncIteration:
        finish(brain)


def has_gaps_in_pitch_and_silence_in_a_log():
    def pitch(size):
        return torch.full((size,), torch.nan if size % 2 else 1.0)

    def log_energy(size):
        return torch.zeros(size, 40).log()

    features = data(pitch=pitch, log_energy=log_energy)
    fit(brain := build(), features, features)
    finish(brain, features)


def exits_with_a_status_and_returns_more_than_a_loss():
    class Own(Recipe):
        def evaluate_batch(self, batch, stage):
            return super().evaluate_batch(batch, stage), len(batch)

        def update_average(self, loss, average):
            return super().update_average(loss[0] if isinstance(loss, tuple) else loss, average)

        def on_stage_end(self, stage, loss, epoch=None):
            super().on_stage_end(stage, loss, epoch)
            if stage == TEST:
                note("arguments.txt", sys.argv[1:], __name__, Path(__file__).name)

    run(Own)
    sys.exit(3)


if __name__ == "__main__":
    start(globals())
