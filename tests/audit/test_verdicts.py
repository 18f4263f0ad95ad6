"""What an audit must find, on any device and in any precision, and the rung that follows."""

import copy
import math
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import robust_sb
from robust_sb import carry
from robust_sb.audit.verdict import Failed, NoVerdict, Passed, Rung, Split, rung_for
from robust_sb.core.diagnosis import is_out_of_memory
from robust_sb.ragged.tensor import plain
from tests.audit.test_ladder import Takes, aware, by_size, ramp
from tests.swap.support import SIZES, Apply, Residual, assert_rows_equal_alone, batch, counts_of


@pytest.mark.parametrize(
    ("verdict", "split", "rung"),
    [
        (Passed(axes={}), None, Rung.AS_IT_IS),
        (Passed(), None, Rung.RAGGED),
        (Failed("it reads the padding"), Split(), Rung.BY_ROW),
        (NoVerdict("it raised"), Split(), Rung.BY_ROW),
        (NoVerdict("it raised"), Split(obstacle="its rows meet"), Rung.AS_STOCK),
        (NoVerdict("it raised"), None, Rung.AS_STOCK),
    ],
)
def test_only_a_pass_allows_the_upper_rungs(verdict, split, rung):
    assert rung_for(verdict, split) == rung


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.kinds = nn.MultiheadAttention(4, 2, 0.3, batch_first=True), set()

    def forward(self, x, padding_mask):
        self.kinds.add(type(x))
        return self.attention(x, x, x, key_padding_mask=padding_mask)[0]


def test_a_module_that_masks_runs_on_plain_tensors_and_its_output_has_lengths(caplog):
    stock, (x, lengths) = Masked(), batch(4, fill=0)
    model, mask = aware(copy.deepcopy(stock)), torch.arange(24) >= torch.tensor(SIZES)[:, None]
    torch.manual_seed(0)
    y = model(carry(x, lengths), mask)
    torch.manual_seed(0)
    assert_close(plain(y), stock(x, mask), rtol=0, atol=0)
    assert model.kinds == {torch.Tensor} and counts_of(y) == list(SIZES) and not caplog.messages


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, 4, stride=4)

    def forward(self, x):
        size = x.size(-1)
        y = self.conv(F.pad(x, (0, math.ceil(size / 4) * 4 - size), "reflect"))
        return y - y.mean(-1, keepdim=True)


class Pairs(nn.Module):
    """It masks, and then averages pairs of frames. That reads padding after an odd count only."""

    def forward(self, x, lengths):
        x = x * (torch.arange(x.size(2)) < (lengths * x.size(2)).round()[:, None, None])
        return F.avg_pool1d(x, 2, ceil_mode=True)


@pytest.mark.parametrize("kind", [Codec, Pairs])
@pytest.mark.parametrize("first", [(40, 30, 15), (40, 32, 16, 8)])
def test_one_batch_does_not_vouch_for_other_lengths(kind, first):
    stock = kind()
    model = aware(copy.deepcopy(stock), strict=True)

    def call(module, x, lengths):
        return module(x, lengths) if kind is Pairs else module(x)

    for sizes in first, (40, 33, 25), (40, 31, 26), (36, 19, 22):
        x, lengths = batch(2, sizes=sizes, fill=0)
        y = call(model, carry(x.mT, lengths, 2), lengths)
        assert_rows_equal_alone(y, lambda row: call(stock, row.mT, torch.ones(1)), x, sizes)


def test_a_module_that_cannot_be_copied_is_not_tried_and_says_so(caplog):
    stock, (x, lengths) = Apply(lambda x: calls.append(1) or ramp(x)), batch(4, fill=0)
    stock.lock, calls = threading.Lock(), []
    assert_close(plain(aware(stock)(carry(x, lengths))), ramp(x))
    assert calls == [1] and "cannot be copied" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_rounding_passes_and_a_small_fault_does_not(dtype, device):
    slightly = Apply(lambda x: x + 0.01 * (by_size(x) - x))
    model = aware(nn.ModuleDict({"deep": nn.Sequential(*map(Residual, [64] * 6)), "off": slightly}))
    x, lengths = batch(64)
    with torch.autocast(device.type, dtype):
        for part in model.to(device).values():
            part(carry(x.to(device) + 1, lengths))
    runs = robust_sb.plan_conversion(model).runs
    assert [path for path, way in runs.items() if way != "batched"] == ["off"]


def test_no_trial_uses_an_index_that_a_row_alone_does_not_have(device):
    x, lengths = batch(4, fill=0)
    x, places = x.to(device), torch.tensor([0, 20], device=device)
    y = aware(Takes(lambda x, places: x[:, places]))(carry(x, lengths), places)
    assert_close(plain(y), x[:, places])
    assert_close(plain(carry(x, lengths).index_fill(1, places, 0)), x.index_fill(1, places, 0))


def test_an_index_out_of_range_ends_the_stand_in(device):
    if device.type != "gpu":
        pytest.skip("Only the stand-in survives this.")
    with pytest.raises(BaseException, match="device-side assert") as caught:
        torch.ones(2, device=device)[torch.tensor([2], device=device)]
    assert not isinstance(caught.value, Exception)


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="torch has only allow_tf32")
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_is_off_in_an_audit_and_then_as_it_was(precision, request):
    settings, seen = (torch.backends.cudnn.conv, torch.backends.cuda.matmul), []
    for setting in settings:
        request.addfinalizer(partial(setattr, setting, "fp32_precision", setting.fp32_precision))
        setting.fp32_precision = precision
    model = aware(Apply(lambda x: seen.append({s.fp32_precision for s in settings}) or x))
    model(carry(*batch(4)))
    assert seen[0] == {"ieee"} and seen[-1] == {s.fp32_precision for s in settings} == {precision}


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        MemoryError(),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_a_lack_of_memory_is_no_verdict_on_the_module(error):
    errors = [error]

    def once(x):
        if errors:
            raise errors.pop()
        return x.flip(1)

    model, (x, lengths) = aware(Apply(once)), batch(4)
    with pytest.raises(type(error)):
        model(carry(x, lengths))
    assert_rows_equal_alone(model(carry(x, lengths)), once, x)
    assert is_out_of_memory(error) and robust_sb.plan_conversion(model).runs["Apply"] == "batched"


def test_a_code_that_flips_by_rounding_does_not_pass_for_rows_that_meet():
    class Quantiser(torch.nn.Module):
        def forward(self, x):
            codes = (x[:, :, 0] > x[:, :, 0].sum(1, keepdim=True) / x.size(1)).long()
            codes[:, 0] = len(x) > 1  # As a near tie falls, with another kernel for one row.
            return codes

    x, model = torch.rand(3, 12, 2), robust_sb.convert(Quantiser().eval(), length_aware=True)
    codes = model(robust_sb.carry(x, [1, 0.5, 0.75]))
    assert codes[1, :6].tolist() == Quantiser()(x[1:2, :6])[0].tolist()
