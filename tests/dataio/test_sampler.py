import logging
import random
from itertools import chain, islice

import pytest
import speechbrain as sb
import torch
from speechbrain.dataio import sampler as stock
from speechbrain.dataio.dataloader import make_dataloader
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.utils.checkpoints import Checkpointer
from torch.utils.data import Subset

from robust_sb.dataio.sampler import DynamicBatchSampler, MinLengthSampler

DURATIONS = [round(random.Random(n).uniform(0.1, 3), 2) for n in range(60)]


def no_audio(path):
    raise AssertionError("The sampler loaded audio.")


def make_data(durations=DURATIONS, key="duration"):
    data = {f"u{n}": {key: value, "wav": "a.wav"} for n, value in enumerate(durations)}
    return DynamicItemDataset(data, [{"func": no_audio, "takes": "wav", "provides": "sig"}], ["id"])


def plain(data, min_length=0.6, key="duration", **kwargs):
    return MinLengthSampler(data, min_length, key, **kwargs)


def dynamic(data, min_length=0.6, key="duration", shuffle=False, **kwargs):
    return DynamicBatchSampler(
        data, 6, 4, lambda x: x[key], shuffle, min_length=min_length, **kwargs
    )


def loader_options(sampler):
    is_plain = isinstance(sampler, MinLengthSampler)
    return {"sampler": sampler, "batch_size": 4} if is_plain else {"batch_sampler": sampler}


def ids(batches):
    return [name for batch in batches for name in batch.id]


def loader(data, sampler, **kwargs):
    return make_dataloader(data, **loader_options(sampler), **kwargs)


both = pytest.mark.parametrize("make", [plain, dynamic])


@both
@pytest.mark.parametrize("view", [{}, {"sort_key": "duration"}, {"key_max_value": {"duration": 2}}])
def test_a_brain_gets_each_long_utterance_once_and_the_report_names_the_rest(make, view):
    data = make_data().filtered_sorted(**view)
    sampler = make(data)
    brain = sb.Brain({}, run_opts={"device": "cpu"})
    batches = brain.make_dataloader(data, sb.Stage.TRAIN, **loader_options(sampler))
    long = [name for name in data.data_ids if data.data[name]["duration"] >= 0.6]
    assert sorted(ids(batches)) == sorted(long)
    assert sampler.report.dropped_ids == [name for name in data.data_ids if name not in long]
    assert len(sampler) == len(list(sampler)) and len(batches) == len(list(batches))


def test_the_order_is_the_datasets_and_the_threshold_itself_is_kept():
    data = make_data([0.9, 0.59, 0.6, 2])
    assert list(plain(data)) == [0, 2, 3]
    assert list(plain(Subset(data, [1, 3]))) == [1]


@both
def test_one_line_gives_the_count_the_seconds_and_the_share(make, caplog):
    with caplog.at_level(logging.INFO, "robust_sb"):
        list(make(make_data([0.5, 0.5, 1, 2])))
    (line,) = [r.getMessage() for r in caplog.records if r.name.startswith("robust_sb")]
    assert "2 of 4 utterances (50.0%)" in line and "1.00 of 4.00 s (25.0%)" in line


@both
def test_dropping_everything_shows_the_threshold_and_the_longest(make):
    with pytest.raises(ValueError, match=r"9600.*'u1'.*2\.5.*seconds"):
        make(make_data([1, 2.5]), 9600)


@both
@pytest.mark.parametrize("bad", [None, "long", "", float("nan"), float("inf"), -1, True])
def test_a_bad_length_names_the_utterance(make, bad):
    with pytest.raises(ValueError, match="'u1'"):
        make(make_data([1, bad]))


@both
def test_a_missing_length_names_the_utterance_and_its_columns(make):
    with pytest.raises(ValueError, match=r"'u0'.*'frames'.*'duration'"):
        make(make_data(), key="frames")


@both
@pytest.mark.parametrize("bad", [-1, float("nan"), "auto"])
def test_a_bad_threshold_is_refused(make, bad):
    with pytest.raises(ValueError, match="min_length must be"):
        make(make_data(), bad)


@both
def test_a_length_column_that_loaded_as_text_is_read_as_a_number(make):
    assert make(make_data(["9", "100"], "frames"), 16, "frames").report.dropped_ids == ["u0"]


@pytest.mark.parametrize("ordering", ["random", "ascending", "descending"])
@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"drop_last": True, "verbose": True}])
def test_without_a_threshold_dynamic_batches_are_stocks(ordering, options):
    ours, theirs = (
        cls(make_data(), 6, 4, batch_ordering=ordering, **options)
        for cls in (DynamicBatchSampler, stock.DynamicBatchSampler)
    )
    for epoch in (0, 3):
        ours.set_epoch(epoch), theirs.set_epoch(epoch)
        assert list(ours) == list(theirs)


def test_max_batch_ex_is_never_exceeded():
    sampler = dynamic(make_data([0.01] * 11), 0, max_batch_ex=3)
    assert sorted(map(len, sampler)) == [2, 3, 3, 3]


def test_lengths_can_be_given_as_a_list():
    sampler = DynamicBatchSampler("abc", 6, 2, lengths_list=[1, 0.1, 1], min_length=0.5)
    assert sorted(chain(*sampler)) == [0, 2] and sampler.report.dropped_ids == [1]
    with pytest.raises(ValueError, match="2 lengths for 3 items"):
        DynamicBatchSampler("abc", 6, 2, lengths_list=[1, 1])


@both
def test_the_order_depends_on_seed_and_epoch_alone(make):
    def order(seed, epoch):
        sampler = make(make_data(), shuffle=True, seed=seed)
        list(sampler), sampler.set_epoch(epoch), list(sampler)
        return list(sampler)

    state = torch.get_rng_state()
    assert order(1, 2) != order(1, 3) != order(5, 3)
    counting = make(make_data(), shuffle=True, seed=1)
    assert [list(counting) for _ in range(3)] == [order(1, epoch) for epoch in range(3)]
    assert torch.equal(state, torch.get_rng_state())


@both
@pytest.mark.parametrize(("left", "workers"), [(5, 0), (0, 0), (1, 1), (None, 0)])
def test_a_resumed_loader_gives_each_remaining_batch_once(make, left, workers, tmp_path):
    def start():
        sampler = make(data := make_data(), shuffle=True)
        batches = loader(data, sampler, num_workers=workers)
        return batches, Checkpointer(tmp_path, {"sampler": sampler, "dataloader": batches})

    batches, checkpointer = start()
    list(batches)
    running = iter(batches)
    list(running if left is None else islice(running, len(batches) - left))
    checkpointer.save_checkpoint(end_of_epoch=left is None)
    expected = ([] if left is None else [ids(running)]) + [ids(batches)]

    batches, checkpointer = start()
    checkpointer.recover_if_possible()
    assert [ids(batches) for _ in expected] == expected


@both
def test_ranks_share_the_kept_utterances_in_equal_steps(make):
    shards = []
    for rank in range(2):
        shard = stock.DistributedSamplerWrapper(
            make(make_data(), shuffle=True), num_replicas=2, rank=rank
        )
        shard.set_epoch(4)
        shards.append(list(shard))
        assert list(shard) == shards[-1]
    indices = chain(*shards) if make is plain else chain(*chain(*shards))
    assert len(shards[0]) == len(shards[1])
    assert set(indices) == {n for n, length in enumerate(DURATIONS) if length >= 0.6}


@both
@pytest.mark.parametrize(
    ("data", "options", "edit", "reason"),
    [
        (make_data(), {"min_length": 0.7}, {}, r"min_length was 0\.6 and is 0\.7"),
        (make_data(DURATIONS[1:]), {}, {}, "manifest.*60 utterances then, 59 now"),
        (make_data().filtered_sorted(sort_key="duration"), {}, {}, "manifest"),
        (make_data(), {"shuffle": True}, {}, "shuffle was False"),
        (make_data(), {}, {"version": 99}, "format version 99"),
    ],
)
def test_resuming_with_something_else_is_refused_with_the_reason(make, data, options, edit, reason):
    with pytest.raises(ValueError, match=reason):
        make(data, **options).load_state_dict(make(make_data()).state_dict() | edit)


def test_between_epochs_the_batch_size_may_change_but_not_the_threshold(tmp_path):
    Checkpointer(tmp_path, {"sampler": dynamic(make_data())}).save_checkpoint()
    Checkpointer(tmp_path, {"sampler": dynamic(make_data(), max_batch_ex=1)}).recover_if_possible()
    with pytest.raises(ValueError, match="min_length"):
        Checkpointer(tmp_path, {"sampler": dynamic(make_data(), 1)}).recover_if_possible()
