import pytest
import torch
from speechbrain.utils import checkpoints as stock

from robust_sb.utils.checkpoints import SEAL, Checkpointer


@pytest.fixture
def checkpointer(tmp_path):
    return Checkpointer(tmp_path, {"model": torch.nn.Linear(2, 2)})


def test_stock_loads_a_checkpoint_that_was_cut_short(tmp_path):
    checkpointer = stock.Checkpointer(tmp_path, {"model": torch.nn.Linear(2, 2)})
    checkpointer.save_checkpoint()
    checkpointer.save_checkpoint().paramfiles["model"].write_bytes(b"")
    with pytest.raises(EOFError):
        checkpointer.recover_if_possible()


@pytest.mark.parametrize("name", ["model.ckpt", SEAL])
@pytest.mark.parametrize("kept", [None, 0, 20])
def test_a_missing_or_short_file_is_named_once_and_left_on_disk(checkpointer, caplog, name, kept):
    whole, cut = checkpointer.save_checkpoint(), checkpointer.save_checkpoint()
    file = cut.path / name
    file.unlink() if kept is None else file.write_bytes(file.read_bytes()[:kept])
    assert checkpointer.recover_if_possible().path == whole.path
    checkpointer.save_and_keep_only()
    assert caplog.text.count(f"Skipping {cut.path}") == 1
    assert cut.path.exists()
    assert not whole.path.exists()


def test_a_kill_at_any_byte_of_the_metadata_is_noticed(checkpointer):
    cut = checkpointer.save_checkpoint({"WER": 3.5, "zeta": [1, 2]})
    meta = (cut.path / stock.METAFNAME).read_bytes()
    (cut.path / SEAL).unlink()
    for size in range(len(meta) + 1):
        (cut.path / stock.METAFNAME).write_bytes(meta[:size])
        assert checkpointer.list_checkpoints() == []


def test_checkpoints_load_both_ways(checkpointer, tmp_path):
    theirs = stock.Checkpointer(tmp_path, {"model": torch.nn.Linear(2, 2)})
    for saver, loader in [(theirs, checkpointer), (checkpointer, theirs)]:
        weight = torch.nn.init.normal_(saver.recoverables["model"].weight)
        saver.save_checkpoint()
        loader.recover_if_possible()
        assert torch.equal(loader.recoverables["model"].weight, weight)


def test_a_save_costs_no_more_for_the_saves_before_it(checkpointer, monkeypatch):
    listings, list_checkpoints = [], checkpointer.list_checkpoints

    def counted():
        listings[-1] += 1
        return list_checkpoints()

    monkeypatch.setattr(checkpointer, "list_checkpoints", counted)
    for _ in range(3):
        listings.append(0)
        checkpointer.save_and_keep_only()
    assert listings[0] == listings[2] > 0
