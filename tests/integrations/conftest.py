import pytest
import torch


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """The folder of each tiny pretrained model."""
    from tests.integrations import tiny

    new = tmp_path_factory.mktemp
    return {
        "group": tiny.saved(new("group")),
        "layer": tiny.saved(new("layer"), norm="layer"),
        "wavlm": tiny.saved(new("wavlm"), "WavLMModel"),
        "hubert": tiny.saved(new("hubert"), "HubertModel", "layer"),
        "other": tiny.saved(new("other"), "UniSpeechSatModel"),
        "whisper": tiny.saved_whisper(new("whisper")),
    }


@pytest.fixture
def distribute(tmp_path):
    """``DistributedDataParallel``, in a group of one process."""
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield torch.nn.parallel.DistributedDataParallel
    torch.distributed.destroy_process_group()
