"""Scripts in the styles of SpeechBrain's own recipes."""

import copy
from functools import partial

import speechbrain as sb
import torch
from kit import PAIRS, TEST, TRAIN, Recipe, build, data, finish, fit, network, note, start
from kit import train_and_test as run
from speechbrain.dataio.sampler import DynamicBatchSampler
from speechbrain.nnet.schedulers import NewBobScheduler, NoamScheduler, update_learning_rate
from speechbrain.processing.features import InputNormalization
from speechbrain.utils import checkpoints
from speechbrain.utils.epoch_loop import EpochCounterWithStopper
from speechbrain.utils.metric_stats import MetricStats
from speechbrain.utils.train_logger import FileTrainLogger


def keeps_the_last_three():
    class Own(Recipe):
        def validated(self, meta, epoch):
            self.checkpointer.save_and_keep_only(meta=meta, num_to_keep=3)

    run(Own, epochs=5)


def keeps_only_the_best_and_tests_with_no_key():
    class Own(Recipe):
        def validated(self, meta, epoch):
            self.checkpointer.save_and_keep_only(meta=meta, min_keys=["error"], keep_recent=False)

    fit(brain := build(Own))
    finish(brain)


def averages_then_keeps_only_the_average():
    class Own(Recipe):
        def validated(self, meta, epoch):
            self.checkpointer.save_and_keep_only(meta=meta, min_keys=["error"], num_to_keep=3)

        def on_evaluate_start(self, max_key=None, min_key=None):
            super().on_evaluate_start()
            found = self.checkpointer.find_checkpoints(max_key=max_key, min_key=min_key)
            self.modules.model.load_state_dict(checkpoints.average_checkpoints(found, "model"))

        def on_stage_end(self, stage, loss, epoch=None):
            super().on_stage_end(stage, loss, epoch)
            if stage == TEST:
                self.checkpointer.save_and_keep_only(meta={"error": 0}, min_keys=["error"])

    run(Own, epochs=4)


def has_a_predicate_on_its_own_metadata():
    class Own(Recipe):
        def validated(self, meta, epoch):
            self.checkpointer.save_and_keep_only(
                meta=meta | {"epoch": epoch},
                min_keys=["error"],
                ckpt_predicate=lambda checkpoint: checkpoint.meta["epoch"] % 2 != 0,
            )

    run(Own, epochs=4)


def saves_under_one_name():
    class Own(Recipe):
        def validated(self, meta, epoch):
            self.checkpointer.save_checkpoint(meta=meta, name="latest")

    run(Own)


def names_each_epoch_and_deletes_by_itself():
    class Own(Recipe):
        def validated(self, meta, epoch):
            self.checkpointer.save_checkpoint(meta=meta, name=f"epoch{epoch}")
            self.checkpointer.delete_checkpoints(num_to_keep=2)

    run(Own)


def saves_after_training_too():
    class Own(Recipe):
        def trained(self, loss, epoch):
            self.checkpointer.save_and_keep_only(meta={"error": 9}, min_keys=["error"])

    run(Own)


def saves_in_mid_epoch():
    brain = build(ckpt_interval_steps=1)
    fit(brain, data(6), shuffle=True)
    finish(brain, min_key="error")


def saves_by_steps_from_its_own_hook():
    class Own(Recipe):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            if self.optimizer_step % 3 == 0:
                self.checkpointer.save_and_keep_only(
                    meta={"step": self.optimizer_step, "error": 9},
                    end_of_epoch=False,
                    ckpt_predicate=lambda checkpoint: "step" in checkpoint.meta,
                )

    run(Own)


def summarises_a_training_metric():
    def height(predictions):
        return predictions.mean((1, 2))

    class Own(Recipe):
        def on_stage_start(self, stage, epoch=None):
            self.metric = MetricStats(lambda predictions: height(predictions))

        def compute_objectives(self, predictions, batch, stage):
            self.metric.append(batch.id, predictions)
            self.last_batch = batch
            return super().compute_objectives(predictions, batch, stage)

        def trained(self, loss, epoch):
            self.train_loss = self.metric.summarize("average")
            torch.save(self.last_batch.sig.data, f"sample{epoch}.pt")

    run(Own)


def anneals_by_the_validation_error():
    class Own(Recipe):
        def validated(self, meta, epoch):
            old, new = self.hparams.annealing(meta["error"])
            update_learning_rate(self.optimizer, new)
            self.hparams.logger.log_stats({"epoch": epoch, "lr": old}, valid_stats=meta)
            super().validated(meta, epoch)

    hparams = {"logger": FileTrainLogger("stats.txt")}
    run(Own, epochs=4, saved={"annealing": NewBobScheduler(0.05)}, hparams=hparams)


def warms_up_and_accumulates_gradients():
    class Own(Recipe):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            if should_step:
                self.hparams.noam(self.optimizer)

    brain = build(Own, saved={"noam": NoamScheduler(0.1, 2)}, grad_accumulation_factor=2)
    fit(brain, data(8))
    finish(brain, min_key="error")


def normalises_globally():
    class Own(Recipe):
        def inputs(self, batch, stage):
            x, lengths = batch.sig
            return self.hparams.normalize(x[..., None], lengths, epoch=self.epoch)[..., 0]

    model = network(sb.nnet.normalization.BatchNorm1d(input_size=2))
    run(Own, model, saved={"normalize": InputNormalization(update_until_epoch=9)})


def stops_early():
    class Own(Recipe):
        def validated(self, meta, epoch):
            self.hparams.epoch_counter.update_metric(meta["error"])
            super().validated(meta, epoch)

    counter = EpochCounterWithStopper(5, limit_to_stop=2, limit_warmup=0, direction="min")
    if not hasattr(counter, "update_metric"):
        counter.update_metric = lambda error: None
    run(Own, epochs=counter)


def stops_at_a_step_limit():
    run(epochs=5, optimizer_step_limit=6)


def validates_every_other_epoch():
    class Own(Recipe):
        def _fit_valid(self, valid_set, epoch, enable):
            if epoch % 2:
                super()._fit_valid(valid_set, epoch, enable)

    run(Own)


def has_two_optimisers():
    class Own(Recipe):
        def init_optimizers(self):
            first, last = self.modules.model
            self.optimizers_dict = {
                "slow": torch.optim.SGD(first.parameters(), lr=0.01),
                "fast": torch.optim.Adam(last.parameters(), lr=0.1),
            }
            self.checkpointer.add_recoverables(self.optimizers_dict)

        def freeze_optimizers(self, optimizers):
            return optimizers if self.epoch > 1 else {"fast": optimizers["fast"]}

    run(Own)


def switches_its_optimiser():
    class Own(Recipe):
        def fit_batch(self, batch):
            if self.epoch >= 3 and not hasattr(self, "switched"):
                self.optimizer, self.switched = torch.optim.SGD(self.modules.parameters(), 0.01), 1
                self.optimizers_dict = {"opt_class": self.optimizer}
                self.checkpointer.add_recoverable("optimizer", self.optimizer)
            return super().fit_batch(batch)

    run(Own, epochs=4)


def is_adversarial():
    class Own(Recipe):
        def init_optimizers(self):
            self.for_model = torch.optim.Adam(self.modules.model.parameters(), 0.05)
            self.for_critic = torch.optim.Adam(self.hparams.critic.parameters(), 0.05)
            self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.for_model, 0.5)
            self.optimizers_dict = {"g": self.for_model, "d": self.for_critic}
            self.checkpointer.add_recoverables(self.optimizers_dict | {"lr": self.schedule})

        def fit_batch(self, batch):
            for sign, optimizer in (1, self.for_critic), (-1, self.for_model):
                loss = sign * self.hparams.critic(self.compute_forward(batch, TRAIN)).tanh().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            self.last_losses = {TRAIN: loss.item()}
            return loss.detach()

        def validated(self, meta, epoch):
            self.schedule.step()
            super().validated(meta | {"train": self.last_losses[TRAIN]}, epoch)

    run(Own, saved={"critic": torch.nn.Linear(1, 1)})


def fits_within_an_epoch():
    class Own(Recipe):
        is_inner = False

        def on_fit_start(self):
            if not self.is_inner:
                super().on_fit_start()

        def on_stage_start(self, stage, epoch=None):
            if stage == TRAIN and not self.is_inner:
                self.is_inner = True
                self.fit(range(1), data(2), train_loader_kwargs=PAIRS)
                self.is_inner = False

    run(Own)


def keeps_a_moving_average_with_hooks_of_its_own():
    class Own(Recipe):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(weight.data, 0.3)

    def load(part, path, end_of_epoch):
        part.load_state_dict(torch.load(path)["ema"])

    def save(part, path):
        torch.save({"ema": part.state_dict()}, path)

    average = copy.deepcopy(model := network())
    brain = build(Own, model)
    brain.checkpointer.add_recoverable("ema", average, load, save)
    fit(brain)
    finish(brain, min_key="error")


def batches_by_duration():
    train, brain = data(8), build()
    sampler = DynamicBatchSampler(train, 1, bucket_boundaries=[0.2], max_batch_ex=3, shuffle=False)
    loader = sb.dataio.dataloader.make_dataloader(train, batch_sampler=sampler)
    brain.fit(brain.hparams.epoch_counter, loader, data(), valid_loader_kwargs=dict(PAIRS))
    finish(brain, min_key="error")


def has_nominal_epochs():
    fit(brain := build(), data(4), looped_nominal_epoch=2)
    finish(brain, min_key="error")


def tests_several_sets():
    fit(brain := build(optimizer=partial(torch.optim.Adadelta, lr=1.0)))
    for count in 4, 5:
        note("sets.txt", count)
        finish(brain, data(count), f"final{count}.pt", min_key="error")


if __name__ == "__main__":
    start(globals())
