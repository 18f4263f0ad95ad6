"""Lengths through DistributedDataParallel in two processes, and through DataParallel's replicas."""

import copy

import pytest
import torch
from speechbrain.nnet import CNN
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import robust_sb
from robust_sb.nnet.containers import LengthsCapableSequential
from tests.processes import in_two_processes
from tests.swap.support import Residual, assert_rows_equal_alone, batch, counts_of

SIZES = [(20, 7, 12), (9, 15, 15)]
MODELS = {
    "ours": lambda: CNN.Conv1d(4, 3, in_channels=4, stride=2),
    "foreign": Residual,
    "chain": lambda: nn.Sequential(CNN.Conv1d(4, 3, in_channels=4, stride=2), Residual()),
}


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def in_each_process(rank):
    for build in MODELS.values():
        torch.manual_seed(0)
        stock, batches = build(), [batch(4, sizes=sizes) for sizes in SIZES]
        fresh = copy.deepcopy(stock)
        for (x, _), sizes in zip(batches, SIZES, strict=True):
            for row, size in enumerate(sizes):
                (stock(x[row : row + 1, :size]).square().sum() / 2).backward()

        for way in ("before", "after", "unused", "child"):
            model = copy.deepcopy(fresh)
            if way == "before":
                robust_sb.convert(model, length_aware=True)
            wrapped = DDP(model, find_unused_parameters=way == "unused")
            if way == "child":
                wrapped = LengthsCapableSequential(wrapped, length_aware=True)
            elif way != "before":
                robust_sb.convert(wrapped, length_aware=True)
            y = wrapped(robust_sb.carry(*batches[rank]))
            rows = zip(y, counts_of(y), strict=True)
            sum(row[:count].square().sum() for row, count in rows).backward()
            assert_close(gradients(model), gradients(stock), rtol=1e-4, atol=1e-4)
            again, lengths = robust_sb.forward_with_lengths(wrapped, *batches[rank])
            assert (lengths * again.size(1)).round().tolist() == counts_of(y)
            again.nan_to_num().sum().backward()

        wrapped = DDP(model := LengthsCapableSequential(copy.deepcopy(fresh), length_aware=True))
        y, lengths = wrapped.module.forward_with_lengths(*batches[rank])
        (
            y * (torch.arange(y.size(1)) < (lengths * y.size(1)).round()[:, None])[..., None]
        ).square().sum().backward()
        assert_close(gradients(model), gradients(stock), rtol=1e-4, atol=1e-4)


def test_ddp_averages_exact_gradients_also_for_a_call_that_skips_its_forward(tmp_path):
    in_two_processes(in_each_process, tmp_path)


class TwoReplicas(nn.DataParallel):
    """torch's own forward, with the steps that need two GPUs done on one device."""

    def __init__(self, module):
        super().__init__(module)
        self.device_ids, self.output_device = [0, 1], 0
        self.src_device_obj = next(module.parameters()).device

    def scatter(self, inputs, kwargs, device_ids):
        return list(zip(*(x.chunk(2) for x in inputs), strict=True)), [kwargs, kwargs]

    def replicate(self, module, device_ids):
        def replica(part):
            twin = part._replicate_for_data_parallel()
            twin._parameters = dict(part._parameters)
            twin._modules = {name: replica(child) for name, child in part._modules.items()}
            return twin

        return [replica(module) for _ in device_ids]

    def parallel_apply(self, replicas, inputs, kwargs):
        return [m(*a, **k) for m, a, k in zip(replicas, inputs, kwargs, strict=True)]

    def gather(self, outputs, output_device):
        return torch.cat(outputs)


@pytest.mark.parametrize("name", MODELS)
def test_each_replica_gets_the_lengths_of_its_own_rows(name):
    stock, sizes = MODELS[name](), (24, 9, 17, 6)
    model = robust_sb.convert(TwoReplicas(copy.deepcopy(stock)), length_aware=True)
    x, lengths = batch(4, sizes=sizes)
    y = model(robust_sb.carry(x, lengths))
    assert_rows_equal_alone(y, stock, x, sizes)
    assert counts_of(y) == [stock(x[:1, :size]).size(1) for size in sizes]
