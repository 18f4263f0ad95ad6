import pytest
import speechbrain as sb
import torch
from torch.testing import assert_close

from tests.recipes.support import STEADY, Stop, run, weights


@pytest.fixture
def muon():
    import muon

    return muon.Muon


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_a_step_is_as_long_in_the_weakest_direction_as_in_the_strongest(muon, shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    weight, unused = torch.zeros(shape), torch.ones(shape)
    weight.grad = left * torch.logspace(2, 0, 6) @ right
    muon([weight, unused], lr=1, weight_decay=0.5).step()
    lengths = (left.T @ -weight @ right.T).diagonal() / (0.2 * 20**0.5)
    assert_close(lengths, torch.ones(6), rtol=0, atol=0.35)
    assert (unused == 1).all()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="came with torch 2.9")
def test_it_follows_torchs_to_the_precision_of_bf16(muon):
    torch.manual_seed(0)
    ours = torch.randn(12, 5)
    theirs, settings = ours.clone(), {"lr": 0.1, "weight_decay": 0.3}
    optimizers = (
        muon([ours], **settings),
        torch.optim.Muon([theirs], **settings, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(5, 12, 5):
        ours.grad, theirs.grad = gradient, gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ours, theirs, rtol=0, atol=0.005)


@pytest.mark.slow
def test_both_optimisers_share_the_weights_and_the_schedule_and_resume(corpus, output, watch):
    yaml = "branchformer_large.yaml"
    settings = STEADY | {"muon": True, "dynamic_batching": False, "preflight": False}
    settings |= {"number_of_epochs": 1}
    watch.stop_at = (sb.Stage.TRAIN, 1, 3)
    with pytest.raises(Stop):
        run(corpus, output, yaml, **settings)
    with pytest.raises(ValueError, match="muon"):
        run(corpus, output, yaml, **settings | {"muon": False})
    run(corpus, output, yaml, **settings)
    assert watch.trained[-1] == (1, 3)
    brain = run(corpus, whole := output.with_name("whole"), yaml, **settings)
    assert_close(weights(output), weights(whole), rtol=0, atol=0)

    names = {weight: name for name, weight in brain.modules.named_parameters()}
    adamw, muon = (optimizer.param_groups[0] for optimizer in brain.optimizers_dict.values())
    rest, matrices = ([names[weight] for weight in group["params"]] for group in (adamw, muon))
    assert sorted(rest + matrices) == sorted(names.values())
    assert any("in_proj_weight" in name for name in matrices)
    assert not any(word in name for name in matrices for word in ("emb", "bias", "CNN", "_lin."))
    assert muon["lr"] == adamw["lr"] < brain.hparams.lr
