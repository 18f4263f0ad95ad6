"""Code that handles its own padding trains and validates under `run` as under `python`."""

import pytest
import torch
from speechbrain.nnet.losses import compute_length_mask
from torch.testing import assert_close

from robust_sb import cli
from tests.running.forks import FOLDER
from tests.running.scripts.self_masking import CASES
from tests.running.scripts.with_own_masks import trained

SCRIPT = str(FOLDER / "with_own_masks.py")


def test_there_are_over_a_hundred_cases():
    assert len(CASES) > 100


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if i % 4 else n for i, n in enumerate(CASES)]
)
def test_losses_and_weights_are_pythons_in_a_module_and_in_the_brain(name, tmp_path):
    is_off_by_one = compute_length_mask(torch.ones(1, 13), torch.tensor([7 / 13])).sum() > 7
    if is_off_by_one and name.startswith("loss: SpeechBrain's"):
        pytest.skip("This SpeechBrain's mask takes in a frame of padding, by rounding.")
    file = tmp_path / "results.pt"
    expected = trained(CASES[name], "module")
    assert expected["losses"].isfinite().all()
    for place in "module", "forward", "objectives":
        assert cli.main(["run", SCRIPT, str(file), place, name]) == 0
        found = torch.load(file)
        assert_close(
            found, expected, rtol=1e-4, atol=1e-5, msg=lambda text, at=place: f"{at}: {text}"
        )
