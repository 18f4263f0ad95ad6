import pickle

import pytest
import torch
from speechbrain.dataio.batch import PaddedBatch as StockBatch
from speechbrain.dataio.dataloader import make_dataloader
from speechbrain.dataio.dataset import DynamicItemDataset

from robust_sb.dataio.batch import PaddedBatch


def examples(*tensors):
    return [{"id": f"u{row}", "x": tensor} for row, tensor in enumerate(tensors)]


@pytest.mark.parametrize("trailing", [(), (3,)])
def test_two_empty_tensors_have_lengths_of_zero(trailing):
    items = examples(torch.zeros(0, *trailing), torch.zeros(0, *trailing))
    with pytest.raises(ZeroDivisionError):
        StockBatch(items)
    data, lengths = PaddedBatch(items).x
    assert data.shape == (2, 0, *trailing)
    assert lengths.tolist() == [0, 0]


def test_one_empty_tensor_has_a_length_of_zero():
    items = examples(torch.LongTensor([]))
    assert StockBatch(items).x.lengths.tolist() == [1]
    data, lengths = PaddedBatch(items).x
    assert (data.shape, data.dtype, lengths.tolist()) == ((1, 0), torch.long, [0])


@pytest.mark.parametrize("sizes", [(4,), (4, 2), (0, 3), (2, 0, 5, 0)])
def test_other_batches_equal_stock(sizes):
    items = examples(*(torch.randn(size, 2) for size in sizes))
    ours, theirs = (cls(items, padding_kwargs={"value": -1}) for cls in (PaddedBatch, StockBatch))
    assert ours.id == theirs.id
    torch.testing.assert_close(tuple(ours.x), tuple(theirs.x), rtol=0, atol=0)


def test_an_empty_float_tensor_leaves_its_mates_integers():
    items = examples(torch.tensor([]), torch.tensor([3, 4]))
    assert StockBatch(items).x.data.is_floating_point()
    assert PaddedBatch(items).x.data.dtype == torch.long


def test_it_collates_in_a_data_loader_and_pickles():
    dataset = DynamicItemDataset({"a": {"x": torch.zeros(0)}, "b": {"x": torch.zeros(0)}})
    dataset.set_output_keys(["id", "x"])
    (batch,) = make_dataloader(dataset, batch_size=2, collate_fn=PaddedBatch)
    batch = pickle.loads(pickle.dumps(batch)).to("cpu")
    assert (batch.id, batch.x.lengths.tolist()) == (["a", "b"], [0, 0])
