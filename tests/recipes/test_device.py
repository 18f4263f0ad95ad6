"""The recipe on ``--device``, held against its own run on the CPU."""

import inspect
import re

import pytest
import speechbrain as sb
import torch
from speechbrain.inference.ASR import EncoderASR, EncoderDecoderASR
from torch.nn import parallel
from torch.nn.parallel._functions import Gather, Scatter
from torch.testing import assert_close

import robust_sb
from robust_sb.corpus.audio import load_audio
from robust_sb.dataio.batch import batch_pad_right
from tests.recipes.support import (
    RATE,
    STEADY,
    Stop,
    clips,
    complaints,
    log,
    run,
    scored_ids,
    weights,
    write_corpus,
)

INTERFACES = {"demo.yaml": EncoderASR, "branchformer_large.yaml": EncoderDecoderASR}
CPU = {"device": "cpu"}
BRIEF = {"number_of_epochs": 1, "preflight": False, "min_valid_duration": 0, "eval_batch_size": 5}


@pytest.fixture
def device(device):
    if device.type == "cpu":
        pytest.skip("It would be held against itself.")
    return device


@pytest.fixture
def corpus(tmp_path):
    """Short clips to score, since every step of a search is slow on the stand-in."""
    splits = {"valid": clips("valid", 0.2, 0.3), "test": clips("test", 0.3, 0.25, 0.1, 0.2, 0.4)}
    return write_corpus(tmp_path / "corpus", **splits)


@pytest.mark.parametrize("yaml", INTERFACES)
def test_a_run_resumes_tests_exports_and_transcribes(corpus, output, yaml, device, watch):
    settings = STEADY | {"number_of_epochs": 1, "dynamic_batching": False, "device": device}
    watch.stop_at = (sb.Stage.TRAIN, 1, 2)
    with pytest.raises(Stop):
        run(corpus, output, yaml, **settings)
    brain = run(corpus, output, yaml, **settings | BRIEF)
    assert watch.trained == [(1, 2), (1, 3)]
    assert {weight.device.type for weight in brain.modules.parameters()} == {device.type}
    assert complaints(output) == []

    cpu = output.with_name("cpu")
    on_cpu = run(corpus, cpu, yaml, **settings | BRIEF | {"device": "cpu"})
    assert_close(brain.hparams.normalize.glob_mean.cpu(), on_cpu.hparams.normalize.glob_mean)
    losses = [re.search(r"test loss: (\S+),", log(f, "train_log.txt"))[1] for f in (output, cpu)]
    assert float(losses[0]) == pytest.approx(float(losses[1]), rel=0.01)
    expected = {name: hypothesis for name, (_, hypothesis) in on_cpu.results.items()}
    assert brain.results == on_cpu.results

    options = {"device": str(device)}
    asr = INTERFACES[yaml].from_hparams(str(output / "pretrained"), run_opts=options)
    assert asr.transcribe_file(str(corpus / "test2.wav")) == expected["test2"]
    batch = batch_pad_right([load_audio(corpus / f"{name}.wav", RATE) for name in expected])
    robust_sb.convert(asr, length_aware=True)
    assert asr.transcribe_batch(*batch)[0] == list(expected.values())
    reference = INTERFACES[yaml].from_hparams(str(output / "pretrained"), run_opts=CPU)
    alone = reference.encode_batch(batch[0][-1:], batch[1][-1:])  # The longest row.
    assert_close(asr.encode_batch(*batch)[-1:].cpu(), alone, rtol=0, atol=1e-3)


def test_test_only_scores_a_run_from_the_cpu(corpus, output, device):
    results = run(corpus, output, **BRIEF).results
    assert run(corpus, output, flags=["--test_only"], device=device).results == results


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_joint_model_trains_and_searches_in_half_precision(corpus, output, device, precision):
    if (device.type, precision) == ("cpu", "fp16"):
        pytest.skip("Stock refuses fp16 on a CPU.")
    types = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda layer, _, y: types.add(y.dtype) if type(layer) is torch.nn.Linear else None
    ):
        settings = {"precision": precision, "eval_precision": precision, "device": device}
        run(corpus, output, "branchformer_large.yaml", muon=True, **BRIEF, **settings)
    assert {"fp16": torch.float16, "bf16": torch.bfloat16}[precision] in types
    assert all(tensor.isfinite().all() for tensor in weights(output).values())
    assert len(scored_ids(output)) == 5 and "nan" not in log(output, "train_log.txt")


@pytest.fixture
def replicas(monkeypatch, device):
    """torch's ``DataParallel`` with two replicas on one device, which run one after the other."""
    seen = []

    def build(self, module):
        torch.nn.Module.__init__(self)
        self.module, self.dim, self.device_ids, self.output_device = module, 0, [0, 0], 0
        self.src_device_obj = next(module.parameters()).device

    def apply(self, copies, inputs, kwargs):
        seen.append(len(copies))
        return [f(*args, **named) for f, args, named in zip(copies, inputs, kwargs, strict=True)]

    def broadcast(tensors, devices, detach=False):
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(parallel.DataParallel, "__init__", build)
    monkeypatch.setattr(parallel.DataParallel, "parallel_apply", apply)
    monkeypatch.setattr(Scatter, "apply", lambda devices, _, dim, x: x.chunk(len(devices), dim))
    monkeypatch.setattr(Gather, "apply", lambda _, dim, *parts: torch.cat(parts, dim))
    replicate = inspect.getmodule(parallel.replicate)
    monkeypatch.setattr(replicate, "_broadcast_coalesced_reshape", broadcast)
    return seen


@pytest.mark.parametrize("yaml", INTERFACES)
def test_replicas_train_with_augmentation_and_leave_their_statistics(
    corpus, output, yaml, device, replicas
):
    settings = BRIEF | {"augment": True, "dynamic_batching": False, "device": device}
    brain = run(corpus, output, yaml, flags=["--data_parallel_backend"], **settings)
    assert replicas == [2, 2, 2]
    assert brain.optimizer.state.keys() >= set(brain.hparams.CNN.parameters())
    assert torch.load(output / "pretrained" / "normalize.ckpt")["glob_mean"].shape == (8,)
    assert len(scored_ids(output)) == 5
    assert complaints(output) == []
