import gc
import importlib
import pkgutil

import pytest
import speechbrain
import torch
from speechbrain.inference.interfaces import Pretrained

torch.set_num_threads(1)  # The suite runs in two processes.
gc.set_threshold(50_000)  # torch holds so many objects that frequent collection is slow.

# The stand-in for a GPU changes torch for the whole process, so only `--device gpu` imports it.
STAND_IN = "gpu"
collect_ignore = [
    "second_device.py",
    "cli/recipe",
    "running/scripts",
    "shipping/recipe",
    "compat/released",
]


def pytest_addoption(parser):
    about = f"where the tests with a `device` run: cpu, cuda, or {STAND_IN} for second_device.py"
    parser.addoption("--device", default="cpu", help=about)
    about = "run each test of test_promises.py on one in N of the zoo's cases, in turn"
    parser.addoption("--one-in", type=int, default=1, metavar="N", help=about)


def pytest_configure(config):
    # Some tests go through all of the registry, which fills as the twins are imported.
    for name in "decoders", "inference", "lobes", "nnet", "processing":
        package = importlib.import_module(f"robust_sb.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if "huggingface" not in module.name:
                importlib.import_module(module.name)
    # Autograd counts the devices at its first pass. After an export it would find a fake GPU and
    # start a thread for it, and no fork could then run a backward pass.
    if config.getoption("--device") != STAND_IN:
        torch.ones((), requires_grad=True).backward()


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") == STAND_IN:
        items[:] = [item for item in items if "device" in getattr(item, "fixturenames", ())]
    items[:] = one_in(config.getoption("--one-in"), items)


def pytest_collection_finish():
    gc.freeze()  # What is imported by now lives to the end, so no collection need walk it.


def one_in(share, items):
    """Each test and setting starts from the next case, so that all tests and all cases run."""
    tests, cases, kept = {}, {}, []
    for item in items:
        settings = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        turn = 0
        if item.path.name == "test_promises.py" and "name" in settings:
            turn = cases.setdefault(settings.pop("name"), len(cases))
            turn += tests.setdefault((item.originalname, repr(settings)), len(tests))
        if turn % share == 0:
            kept.append(item)
    return kept


@pytest.fixture
def device(request, monkeypatch):
    torch.backends.cudnn.allow_tf32 = False  # It rounds more coarsely than the tests allow.
    name = request.config.getoption("--device")
    if name != STAND_IN:
        yield torch.device(name)
        return
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("This torch cannot have a backend written in Python.")
    for kind in (torch.nn.LSTM, torch.nn.GRU):
        monkeypatch.setattr(kind, "forward", lambda *_, **__: pytest.skip("It has no fused RNN."))
    for kind in (speechbrain.Brain, Pretrained):  # Each sets this for a CPU and for CUDA only.
        monkeypatch.setattr(kind, "device_type", STAND_IN, raising=False)
    stand_in = importlib.import_module("tests.second_device")
    with stand_in.on(), torch.jit.optimized_execution(False):  # The fuser knows no such device.
        yield stand_in.DEVICE


@pytest.fixture
def no_float64(device, monkeypatch):
    """The stand-in lacks it, as MPS does."""
    if device.type == STAND_IN:
        monkeypatch.setattr("tests.second_device.REFUSED", {torch.float64})


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
