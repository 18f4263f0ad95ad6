import json
import re
import shutil
from collections import UserList
from functools import partial

import pytest
import speechbrain as sb
import torch
from speechbrain.dataio.dataloader import SaveableDataLoader
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.epoch_loop import EpochCounter
from torch.utils.data import DataLoader

from robust_sb.dataio.batch import PaddedBatch
from robust_sb.dataio.sampler import DynamicBatchSampler, MinLengthSampler
from robust_sb.running.resuming import ResumableMixin


class Stop(Exception):
    pass


class Plain(sb.Brain):
    """Written as SpeechBrain's recipes are: it saves after validation, and uses `train_stats`."""

    def compute_forward(self, batch, stage):
        if (stage, self.hparams.counter.current, self.step) == self.hparams.stop_at:
            raise Stop
        if stage == sb.Stage.TRAIN:
            self.hparams.seen.append(batch.id)
        return self.modules.model(batch.duration.float()[:, None])

    def compute_objectives(self, predictions, batch, stage):
        return (predictions - 1).square().mean()

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == sb.Stage.TRAIN:
            self.train_stats = stage_loss
            self.optimizer.param_groups[0]["lr"] *= 0.5
        elif stage == sb.Stage.VALID:
            self.hparams.log.append((epoch, self.train_stats, stage_loss))
            self.checkpointer.save_and_keep_only()


class Resumable(ResumableMixin, Plain):
    pass


def converted(*args):
    """A Brain that gets the mixin after it was built."""
    brain = Plain(*args)
    brain.__class__ = Resumable
    return brain


def make_dataset(count=14, **columns):
    data = {f"u{index}": {"duration": 0.1 * (index + 1), **columns} for index in range(count)}
    return DynamicItemDataset(data, output_keys=["id", "duration"])


def by_item(dataset, min_length=0.25):
    return {"sampler": MinLengthSampler(dataset, min_length, shuffle=True), "batch_size": 2}


def by_bucket(dataset, min_length=0.25):
    sampler = DynamicBatchSampler(dataset, 2, bucket_boundaries=[0.8], min_length=min_length)
    return {"batch_sampler": sampler}


def by_stock(dataset, **options):
    return {"batch_size": 2, "shuffle": True, **options}


def run(folder, batching=by_item, stop_at=None, cls=Resumable, dataset=None, build=None, **options):
    torch.manual_seed(0)
    model, counter = torch.nn.Linear(1, 1), EpochCounter(options.pop("epochs", 3))
    brain = cls(
        {"model": model},
        partial(torch.optim.Adam, lr=options.pop("lr", 0.1)),
        {
            "counter": counter,
            "stop_at": stop_at,
            "seen": UserList(),  # Unlike a list, a resume does not fill it in.
            "log": UserList(),
            "sample_rate": options.pop("sample_rate", 8000),
        },
        {"device": "cpu", "noprogressbar": True, **options},
        Checkpointer(folder, {"model": model, "counter": counter}),
    )
    dataset = dataset or make_dataset()
    loader_options = batching(dataset)
    train = build(dataset, collate_fn=PaddedBatch, **loader_options) if build else dataset
    if stop_at is None:
        brain.fit(counter, train, dataset, train_loader_kwargs=loader_options)
    else:
        with pytest.raises(Stop):
            brain.fit(counter, train, dataset, train_loader_kwargs=loader_options)
    return brain


def assert_same_run(whole, first, second):
    assert first.hparams.seen + second.hparams.seen == whole.hparams.seen
    assert first.hparams.log + second.hparams.log == whole.hparams.log
    torch.testing.assert_close(
        second.modules.state_dict(), whole.modules.state_dict(), rtol=0, atol=0
    )


def test_stock_brain_loses_the_epoch_before_a_failed_validation(tmp_path):
    first = run(tmp_path, cls=Plain, stop_at=(sb.Stage.VALID, 1, 1))
    assert len(first.hparams.seen) == 6
    assert len(run(tmp_path, cls=Plain).hparams.seen) == 18


@pytest.mark.parametrize("epoch", [1, 3])
@pytest.mark.parametrize("build", [None, SaveableDataLoader, DataLoader])
@pytest.mark.parametrize("batching", [by_item, by_bucket])
def test_restart_goes_on_with_the_validation_that_failed(tmp_path, batching, build, epoch):
    whole = run(tmp_path / "whole", batching, build=build)
    first = run(tmp_path / "run", batching, (sb.Stage.VALID, epoch, 2), build=build)
    assert_same_run(whole, first, run(tmp_path / "run", batching, build=build))


def test_validation_can_fail_twice(tmp_path):
    whole = run(tmp_path / "whole")
    first = run(tmp_path / "run", stop_at=(sb.Stage.VALID, 2, 1))
    assert run(tmp_path / "run", stop_at=(sb.Stage.VALID, 2, 3)).hparams.seen == []
    assert_same_run(whole, first, run(tmp_path / "run"))


@pytest.mark.parametrize("step", [1, 2, 6])
@pytest.mark.parametrize("build", [None, SaveableDataLoader])
@pytest.mark.parametrize("batching", [by_item, by_bucket])
@pytest.mark.slow
def test_each_remaining_batch_is_seen_once_after_a_kill(tmp_path, batching, build, step):
    whole = run(tmp_path / "whole", batching, build=build)
    options = {"build": build, "ckpt_interval_steps": 1}
    first = run(tmp_path / "run", batching, (sb.Stage.TRAIN, 2, step), **options)
    assert_same_run(whole, first, run(tmp_path / "run", batching, **options))


def test_accumulated_gradients_are_not_lost_to_a_kill(tmp_path):
    options = {"grad_accumulation_factor": 2, "ckpt_interval_steps": 1}
    whole = run(tmp_path / "whole", **options)
    first = run(tmp_path / "run", stop_at=(sb.Stage.TRAIN, 2, 4), **options)
    del first.hparams.seen[-1]  # Its gradient had not been applied, so it is due again.
    assert_same_run(whole, first, run(tmp_path / "run", **options))


def test_an_epoch_ended_by_the_step_limit_is_saved_before_validation(tmp_path):
    whole = run(tmp_path / "whole", optimizer_step_limit=8)
    first = run(tmp_path / "run", stop_at=(sb.Stage.VALID, 2, 1), optimizer_step_limit=8)
    assert_same_run(whole, first, run(tmp_path / "run", optimizer_step_limit=8))


@pytest.mark.parametrize("batching", [by_item, by_bucket])
def test_resuming_with_another_threshold_or_manifest_is_refused(tmp_path, batching):
    run(tmp_path, batching, (sb.Stage.VALID, 2, 1))
    with pytest.raises(ValueError, match=r"min_length was 0\.25 and is 0\.5"):
        run(tmp_path, lambda dataset: batching(dataset, 0.5))
    with pytest.raises(ValueError, match="14 utterances then, 13 now"):
        run(tmp_path, batching, dataset=make_dataset(13))


@pytest.mark.filterwarnings("ignore:.*missing a load path")
def test_a_run_begun_without_the_mixin_resumes_with_it(tmp_path):
    run(tmp_path, cls=Plain, stop_at=(sb.Stage.TRAIN, 3, 1))
    assert [epoch for epoch, *_ in run(tmp_path).hparams.log] == [3]


def test_a_damaged_private_checkpoint_gives_way_to_the_recipes(tmp_path):
    whole = run(tmp_path / "whole")
    first = run(tmp_path / "run", stop_at=(sb.Stage.VALID, 2, 1))
    private = tmp_path / "run" / ".robust_sb" / "fit-0"
    assert json.loads((private / "sampler-TRAIN.state").read_text())["epoch"] == 2
    (private / "model.state").write_bytes(b"PK")
    del first.hparams.seen[6:]
    assert_same_run(whole, first, run(tmp_path / "run"))


def test_the_test_loss_ignores_the_step_of_a_checkpoint_from_mid_epoch(tmp_path):
    brain = run(tmp_path, stop_at=(sb.Stage.VALID, 1, 1), ckpt_interval_steps=1)
    dataset = make_dataset()
    durations = torch.tensor([[dataset[index]["duration"]] for index in range(len(dataset))])
    expected = (brain.modules.model(durations) - 1).square().mean().item()
    assert brain.evaluate(dataset) == pytest.approx(expected)


def test_a_brain_with_no_checkpointer_is_refused():
    with pytest.raises(ValueError, match="checkpointer="):
        Resumable({}, run_opts={"device": "cpu"})


def test_a_speechbrain_without_the_hooks_fails_with_the_supported_versions(monkeypatch):
    monkeypatch.delattr(sb.Brain, "_fit_train")
    with pytest.raises(RuntimeError, match=r"1\.0\.0 to 1\.1"):
        Resumable({})


def test_a_brain_that_gets_the_mixin_after_it_was_built_resumes(tmp_path):
    whole = run(tmp_path / "whole")
    first = run(tmp_path / "run", stop_at=(sb.Stage.VALID, 2, 1), cls=converted)
    assert_same_run(whole, first, run(tmp_path / "run", cls=converted))


@pytest.mark.parametrize(
    "stop_at", [(sb.Stage.VALID, 1, 1), (sb.Stage.TRAIN, 2, 2), (sb.Stage.TRAIN, 3, 3)]
)
@pytest.mark.parametrize("batching", [by_item, by_stock])
def test_nominal_epochs_go_on_where_they_stopped(tmp_path, batching, stop_at):
    def looped(dataset):
        return batching(dataset) | {"looped_nominal_epoch": 3}

    whole = run(tmp_path / "whole", looped)
    assert len(whole.hparams.seen) == 9
    first = run(tmp_path / "run", looped, stop_at, ckpt_interval_steps=1)
    assert_same_run(whole, first, run(tmp_path / "run", looped))


COLUMNS = {"wrd": "yes and/or no", "wav": "/scratch/job 1/a.wav"}
CHANGES = [
    ({"batching": lambda data: by_stock(data, batch_size=5)}, "batch_size was 2 and is 5"),
    ({"batching": lambda data: by_stock(data, shuffle=False)}, "the sampler was .*Random"),
    ({"dataset": make_dataset(13, **COLUMNS)}, "IDs or their order changed"),
    ({}, "number of processes was 1 and is 4"),
]


@pytest.mark.parametrize(("change", "reason"), CHANGES)
def test_with_other_batches_the_epoch_starts_again_from_the_saved_weights(
    tmp_path, monkeypatch, capsys, change, reason
):
    same = {"batching": by_stock, "dataset": make_dataset(**COLUMNS)}
    run(tmp_path, stop_at=(sb.Stage.TRAIN, 3, 5), ckpt_interval_steps=2, **same)
    if not change:
        monkeypatch.setattr("robust_sb.running.position.world_size", lambda: 4)
    second = run(tmp_path, **same | change)
    assert re.search(f"mid-epoch.*{reason}.*from the start", capsys.readouterr().err)
    seen = [name for batch in second.hparams.seen for name in batch]
    assert sorted(seen) == sorted((same | change)["dataset"].data_ids)
    assert second.optimizer_step == 2 * 7 + 4 + len(second.hparams.seen)


def test_our_own_sampler_too_goes_on_with_smaller_batches(tmp_path):
    def smaller(data):
        return {"batch_sampler": DynamicBatchSampler(data, 2, 2, max_batch_ex=1, min_length=0.25)}

    run(tmp_path, by_bucket, (sb.Stage.TRAIN, 3, 3), ckpt_interval_steps=1)
    seen = run(tmp_path, smaller).hparams.seen
    assert sorted(seen) == sorted([f"u{index}"] for index in range(2, 14))


def test_corrected_transcripts_and_a_moved_corpus_keep_the_place(tmp_path):
    same = {"batching": by_stock, "dataset": make_dataset(**COLUMNS)}
    whole = run(tmp_path / "whole", **same)
    first = run(tmp_path, stop_at=(sb.Stage.TRAIN, 2, 3), ckpt_interval_steps=2, **same)
    moved = make_dataset(wrd="no", wav="/scratch/job 2/a.wav")
    assert_same_run(whole, first, run(tmp_path, by_stock, dataset=moved))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dataset": make_dataset(**COLUMNS | {"wrd": "no and/or no"})}, "column 'wrd' changed"),
        ({"dataset": make_dataset(**COLUMNS | {"wav": "/scratch/b.wav"})}, "column 'wav' changed"),
        ({"sample_rate": 16000}, "sample_rate was 8000 and is 16000"),
        ({"lr": 0.3}, "optimizer's lr was 0.1 and is 0.3"),
        ({"epochs": 0}, "epoch 1 is not among those to come"),
    ],
)
def test_a_restart_with_other_settings_is_a_new_run_as_on_stock(tmp_path, capsys, change, reason):
    same = {"batching": by_stock, "dataset": make_dataset(**COLUMNS)}
    run(tmp_path / "ours", stop_at=(sb.Stage.VALID, 1, 1), **same)
    ours = run(tmp_path / "ours", **same | change)
    assert reason in capsys.readouterr().err
    stock = run(tmp_path / "stock", cls=Plain, **same | change)
    assert (ours.hparams.seen, ours.hparams.log) == (stock.hparams.seen, stock.hparams.log)


def test_deleting_the_recipes_checkpoints_starts_afresh(tmp_path):
    run(tmp_path, stop_at=(sb.Stage.VALID, 2, 1))
    shutil.rmtree(next(tmp_path.glob("CKPT*")))
    assert len(run(tmp_path).hparams.seen) == 18


def test_the_mixin_works_beneath_a_fit_with_other_arguments(tmp_path):
    class Own(Plain):
        def fit(self, counter, train, valid, train_loader_kwargs):
            super().fit(counter, train, valid, False, train_loader_kwargs)
            self.hparams.log.append(counter.limit)

    cls = type("Ours", (ResumableMixin, Own), {})
    whole = run(tmp_path / "whole", cls=cls)
    first = run(tmp_path / "run", stop_at=(sb.Stage.VALID, 2, 1), cls=cls)
    assert_same_run(whole, first, run(tmp_path / "run", cls=cls))


@pytest.mark.parametrize("stage", [sb.Stage.VALID, sb.Stage.TRAIN])
def test_once_an_epoch_is_trained_the_batch_size_may_change(tmp_path, stage):
    def singly(data):
        return {"batch_sampler": DynamicBatchSampler(data, 2, 2, max_batch_ex=1, min_length=0.25)}

    run(tmp_path, by_bucket, (stage, 2 if stage == sb.Stage.VALID else 3, 1))
    seen = run(tmp_path, singly).hparams.seen
    assert sorted(seen) == sorted([f"u{index}"] for index in range(2, 14))


def test_a_loader_that_keeps_no_position_says_that_the_epoch_starts_again(tmp_path, caplog):
    run(tmp_path, stop_at=(sb.Stage.TRAIN, 3, 3), build=DataLoader, ckpt_interval_steps=1)
    assert len(run(tmp_path, build=DataLoader).hparams.seen) == 6
    assert "DataLoader keeps no position" in caplog.text


def test_a_fit_within_an_epoch_trains_as_it_does_on_stock(tmp_path):
    class Nesting(Plain):
        is_inner = False

        def on_fit_start(self):
            if not self.is_inner:
                super().on_fit_start()

        def on_stage_start(self, stage, epoch=None):
            if stage == sb.Stage.TRAIN and not self.is_inner:
                self.is_inner = True
                for _ in range(2):
                    self.fit(range(1), make_dataset(2))
                self.is_inner = False

    def in_order(dataset):
        return {"batch_size": 7}

    stock = run(tmp_path / "stock", in_order, cls=Nesting)
    ours = run(tmp_path / "ours", in_order, cls=type("Ours", (ResumableMixin, Nesting), {}))
    assert (ours.hparams.seen, ours.hparams.log) == (stock.hparams.seen, stock.hparams.log)
