import pytest
import torch

from tests.fast.differential import run_checked


@pytest.mark.slow
def test_random_layers_equal_stock_and_leave_the_heap_whole():
    child = run_checked(44, 0, ONEDNN_MAX_CPU_ISA="AVX2")  # AVX-512 hides some stray writes.
    assert child.returncode == 0, child.stderr[-2000:]
    if torch.backends.mkldnn.is_available():
        for kind in (
            "image_convolution",
            "sequence_convolution",
            "gating_unit",
            "conformer",
            "product",
            "dense",
        ):
            assert any(kind in line and "tuned" in line for line in child.stdout.splitlines())
