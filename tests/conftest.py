import pytest
import torch

torch.set_num_threads(1)  # The suite runs in two processes.


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the layer and model tests run")


@pytest.fixture
def device(request):
    torch.backends.cudnn.allow_tf32 = False  # It rounds more coarsely than the tests allow.
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
