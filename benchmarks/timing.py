"""Racing functions against each other in one process, and measuring the machine they run on."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from robust_sb.compat.torch_internals import onednn_linear

Step = Callable[[], object]
SHAPES = 16  # A step whose batch varies goes round this many shapes.


@dataclass
class Result:
    """A contestant's median time, and the quartiles of its speed over stock's in each round."""

    seconds: float
    low: float
    ratio: float
    high: float

    def __str__(self) -> str:
        return f"{self.ratio:.2f} ({self.low:.2f}-{self.high:.2f})"


def clock(step: Step, device: torch.device) -> float:
    """The seconds that one call takes, including what it leaves queued on a GPU."""
    start = time.perf_counter()
    step()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def race(
    steps: dict[str, Step], device: torch.device, seconds: float, rounds: int = 7, warm_up: int = 2
) -> dict[str, Result]:
    """Run the steps in turn for about ``seconds`` and at least ``rounds``. The first is stock.

    The order is shuffled each round, because a step inherits its forerunner's cache and heap.
    On a GPU each shape is run once before, since the first to meet it waits for cuDNN's plan.
    """
    for step in [*steps.values()] * (SHAPES if device.type == "cuda" else warm_up):
        clock(step, device)
    names, order = list(steps), torch.Generator().manual_seed(0)
    times: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + seconds
    while len(times[names[0]]) < rounds or time.perf_counter() < deadline:
        for i in torch.randperm(len(names), generator=order).tolist():
            times[names[i]].append(clock(steps[names[i]], device))
    results = {}
    for name, own in times.items():
        ratios = [stock / ours for stock, ours in zip(times[names[0]], own, strict=True)]
        results[name] = Result(statistics.median(own), *statistics.quantiles(ratios, n=4))
    return results


def peak_megabytes(step: Step, device: torch.device) -> float:
    """The most tensor memory that ``step`` holds at once, on top of what was there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak / 1e6


def best_rate(device: torch.device) -> float:
    """Multiply-adds a second in a large matrix product, by torch's own way or by oneDNN."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    side = 1536 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    ways: list[Step] = [lambda: matrix @ matrix]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        ways.append(lambda: onednn_linear(matrix, matrix, None))
    return side**3 / min(clock(way, device) for way in ways * 15)


def machine_limits(device: torch.device) -> tuple[float, float]:
    """``best_rate``, and bytes moved a second in a 32 MB copy."""
    source = torch.randn(1 << 23, device=device)
    target = torch.empty_like(source)
    copy = min(clock(lambda: target.copy_(source), device) for _ in range(10))
    return best_rate(device), 2 * source.nbytes / copy
