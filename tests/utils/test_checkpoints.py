import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from speechbrain.utils import checkpoints as stock

from robust_sb.utils.checkpoints import RUN, SEAL, Checkpointer, CheckpointError
from robust_sb.utils.checkpoints import seals as sealing
from robust_sb.utils.checkpoints.private import PRIVATE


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
    if name == SEAL:
        sealed_inside(cut.path)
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
    cut.paramfiles["model"].unlink()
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
    for _ in range(4):
        listings.append(0)
        checkpointer.save_and_keep_only()
    assert listings[1] == listings[3] > 0


def restarted(folder, optimizer=True):
    parts = {"model": torch.nn.Linear(40, 40)}
    if optimizer:
        parts["optimizer"] = torch.optim.SGD(parts["model"].parameters())
    return Checkpointer(folder, parts)


def sealed_inside(folder):
    """Seal as earlier releases did."""
    shutil.rmtree(folder.parent / PRIVATE, ignore_errors=True)
    with open(folder / stock.METAFNAME, "a") as meta:
        meta.write("sealed: true\n")
    sealing.seal(folder, folder)


def with_sizes_only(folder):
    """Seal as the first release did."""
    sealed_inside(folder)
    (folder / sealing.CHECKSUMS).unlink()
    sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.name != SEAL}
    (folder / SEAL).write_text(json.dumps(sizes))


def zero_fill(file, part=slice(None)):
    data = bytearray(file.read_bytes())
    data[part] = bytes(len(data[part]))
    file.write_bytes(data)


@pytest.mark.parametrize("reseal", [Path, sealed_inside, with_sizes_only])
@pytest.mark.parametrize("part", [slice(None), slice(4096, None), slice(3000, 3100)])
def test_a_zero_filled_file_gives_way_to_the_checkpoint_before_it(tmp_path, caplog, reseal, part):
    whole, spoilt = (restarted(tmp_path).save_checkpoint() for _ in range(2))
    reseal(whole.path), reseal(spoilt.path)
    zero_fill(spoilt.paramfiles["model"], part)
    assert restarted(tmp_path).recover_if_possible().path == whole.path
    assert "model.ckpt does not hold what was saved" in caplog.text


def test_a_checkpoint_is_read_once_and_again_only_when_it_changes(tmp_path, monkeypatch):
    first = restarted(tmp_path).save_checkpoint()
    read, checksum = [], sealing.checksum
    monkeypatch.setattr(sealing, "checksum", lambda path: read.append(path) or checksum(path))
    checkpointer = restarted(tmp_path)
    for _ in range(3):
        checkpointer.save_and_keep_only(num_to_keep=9)
    read = [path for path in read if path.suffix == stock.PARAMFILE_EXT]
    assert len(read) == len(set(read)) == 4 * 2
    zero_fill(first.paramfiles["model"])
    assert len(checkpointer.list_checkpoints()) == 3


@pytest.mark.parametrize("name", ["model.ckpt", SEAL, stock.METAFNAME])
@pytest.mark.parametrize("spoil", [zero_fill, lambda file: file.unlink()])
def test_a_folder_of_damaged_checkpoints_is_not_taken_for_empty(tmp_path, caplog, name, spoil):
    assert restarted(tmp_path).recover_if_possible() is None
    only = restarted(tmp_path).save_checkpoint()
    if name == SEAL:
        sealed_inside(only.path)
    spoil(only.path / name)
    with pytest.raises(CheckpointError, match=f"(?s)earlier work.*{name}.*backup") as refusal:
        restarted(tmp_path).recover_if_possible()
    assert "delet" not in (caplog.text + str(refusal.value)).lower()


def test_weights_without_their_optimizer_load_for_testing_and_refuse_training(tmp_path):
    restarted(tmp_path).save_checkpoint()
    saver = restarted(tmp_path)
    saver.save_checkpoint().paramfiles["optimizer"].unlink()
    with pytest.raises(CheckpointError, match=r"optimizer\.ckpt.*--test_only"):
        restarted(tmp_path).recover_if_possible()
    tester = restarted(tmp_path, optimizer=False)
    tester.recover_if_possible()
    assert torch.equal(tester.recoverables["model"].weight, saver.recoverables["model"].weight)


@pytest.mark.parametrize("as_archive", [True, False])
def test_a_checkpoint_that_its_owner_rewrote_is_used(tmp_path, as_archive):
    checkpoint, other = restarted(tmp_path).save_checkpoint(), torch.nn.Linear(40, 40).half()
    file = checkpoint.paramfiles["model"]
    torch.save(other.state_dict(), file, _use_new_zipfile_serialization=as_archive)
    loader = restarted(tmp_path)
    initial = loader.recoverables["model"].weight.clone()
    assert loader.find_checkpoint() and torch.equal(loader.recoverables["model"].weight, initial)
    loader.recover_if_possible()
    assert torch.equal(loader.recoverables["model"].weight, other.weight.float())


@pytest.mark.parametrize("garbage", [b"PK", b"not a model"])
def test_a_file_replaced_by_what_cannot_be_loaded_is_damage(tmp_path, caplog, garbage):
    whole, spoilt = (restarted(tmp_path).save_checkpoint() for _ in range(2))
    spoilt.paramfiles["optimizer"].write_bytes(garbage)
    assert restarted(tmp_path).recover_if_possible().path == whole.path
    assert "optimizer.ckpt cannot be loaded" in caplog.text


@pytest.mark.parametrize("kept", [0, 20, 3000])
def test_damage_is_found_in_a_checkpoint_with_no_seal(tmp_path, kept):
    saver = stock.Checkpointer(tmp_path, restarted(tmp_path).recoverables)
    whole, spoilt = saver.save_checkpoint(), saver.save_checkpoint()
    zero_fill(spoilt.paramfiles["model"], slice(kept, None))
    assert restarted(tmp_path).recover_if_possible().path == whole.path


def test_a_run_keeps_its_id_across_restarts_and_copies(tmp_path):
    first = restarted(tmp_path / "a").save_checkpoint().meta[RUN]
    copy = shutil.copytree(tmp_path / "a", tmp_path / "copy")
    assert restarted(copy).save_checkpoint().meta[RUN] == first
    assert restarted(tmp_path / "b").save_checkpoint().meta[RUN] != first


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
def test_a_seal_syncs_the_files_and_the_folders_that_name_them(checkpointer, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    folder = checkpointer.save_checkpoint().path.resolve()
    (record,) = (folder.parent / PRIVATE).iterdir()
    seal = record / SEAL, record / sealing.CHECKSUMS, record, record.parent
    assert set(synced) == set(map(str, [*folder.iterdir(), folder, folder.parent, *seal]))


@pytest.mark.parametrize("is_invisible", [False, True])
def test_a_checkpoint_has_stocks_files_and_its_seal_lies_beside_it(checkpointer, is_invisible):
    checkpointer.is_invisible, checkpointer.settings = is_invisible, {"seed": 1}
    saved, private = checkpointer.save_checkpoint(), checkpointer.checkpoints_dir / PRIVATE
    assert {file.name for file in saved.path.iterdir()} == {stock.METAFNAME, "model.ckpt"}
    assert len(list(private.glob(f"*/{SEAL}"))) == 1
    checkpointer.end_fit()
    assert private.exists() != is_invisible
