import random

import numpy as np
import pytest
import torch
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
from speechbrain.lobes.models.transformer.TransformerASR import EncoderWrapper, TransformerASR
from speechbrain.nnet.CNN import Conv1d
from speechbrain.nnet.containers import LengthsCapableSequential
from speechbrain.processing.features import InputNormalization

from robust_sb import convert
from robust_sb.check.min_length import first_true, min_input_length


def branchformer_pipeline():
    transformer = TransformerASR(
        10, 20, d_model=8, nhead=2, num_encoder_layers=1, num_decoder_layers=0, causal=False,
        encoder_module="branchformer", csgu_linear_units=8, attention_type="RelPosMHAXL",
        normalize_before=True,
    )  # fmt: skip
    front_end = ConvolutionFrontEnd(
        (8, 10, 20), 2, 1, out_channels=(4, 4), kernel_sizes=(3, 3), strides=(2, 2),
        residuals=(False, False),
    )  # fmt: skip
    return LengthsCapableSequential(
        features=Fbank(n_mels=20),
        normalize=InputNormalization(),
        cnn=front_end,
        encoder=EncoderWrapper(transformer),
    )


@pytest.mark.parametrize("given", [100, 9600, 16000])
def test_the_stock_branchformer_pipeline_needs_9600_samples(given):
    assert min_input_length(branchformer_pipeline(), torch.randn(2, given)) == 9600


def test_a_converted_pipeline_needs_one_sample():
    assert min_input_length(convert(branchformer_pipeline()), torch.randn(1, 16000)) == 1


@pytest.mark.parametrize(("kernel", "dilation"), [(1, 1), (3, 1), (31, 1), (5, 4)])
def test_a_convolution_needs_one_frame_more_than_its_pad(kernel, dilation):
    conv = Conv1d(2, kernel, in_channels=2, dilation=dilation)
    assert min_input_length(conv, torch.randn(1, 50, 2)) == dilation * (kernel // 2) + 1


def test_nan_counts_as_too_short():
    assert min_input_length(lambda x: x.std(dim=1), torch.randn(1, 9, 2)) == 2


def test_a_model_that_takes_only_multiples_gets_its_least():
    assert min_input_length(lambda x: x.view(1, -1, 7), torch.randn(1, 70)) == 7


def test_a_scripted_model_is_measured():
    model = torch.jit.script(Conv1d(2, 7, in_channels=2))
    assert min_input_length(model, torch.randn(1, 9, 2)) == 4
    assert model.training


def test_an_error_that_more_input_cannot_cure_is_raised():
    with pytest.raises(RuntimeError, match="channels"):
        min_input_length(Conv1d(2, 31, in_channels=4), torch.randn(1, 5, 3))


@pytest.mark.parametrize("error", [KeyError("typo"), RuntimeError("CUDA out of memory")])
def test_an_unrelated_error_on_short_input_is_raised(error):
    def model(x):
        if x.size(1) < 5:
            raise error
        return x

    with pytest.raises(type(error)):
        min_input_length(model, torch.randn(1, 9))


def test_a_model_that_is_never_finite_is_an_error():
    with pytest.raises(ValueError, match="NaN or infinity"):
        min_input_length(lambda x: x / 0, torch.randn(1, 9))


@pytest.mark.parametrize("example", [torch.ones(5), torch.ones(1, 0), torch.ones(1, 3) / 0, [1]])
def test_an_unusable_example_is_refused(example):
    with pytest.raises(ValueError, match="example"):
        min_input_length(torch.nn.Identity(), example)


class Restless(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.normalize, self.dropout = InputNormalization(), torch.nn.Dropout().eval()
        self.conv = Conv1d(2, 5, in_channels=2)

    def forward(self, x, lengths):
        self.calls += 1
        x += random.random() + np.random.rand() + torch.rand(())
        return self.conv(self.normalize(x, lengths))


@pytest.mark.parametrize("through_closure", [False, True])
def test_model_example_and_random_state_are_left_as_found(through_closure):
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    model, example = Restless(), torch.ones(1, 9, 2)
    modes, mean = [m.training for m in model.modules()], model.normalize.glob_mean
    seed()
    expected = draw()
    seed()
    subject = (lambda x: model(x, torch.ones(1))) if through_closure else model
    assert min_input_length(subject, example) == 3
    assert draw() == expected
    assert [m.training for m in model.modules()] == modes
    assert model.calls == 0 and model.normalize.count == 0 and model.normalize.glob_mean is mean
    assert example.eq(1).all()


def test_first_true_finds_every_boundary():
    assert [first_true(lambda n, k=k: n >= k, 99) for k in range(1, 100)] == list(range(1, 100))


@pytest.mark.parametrize(("is_converted", "least"), [(False, 9600), (True, 1)])
def test_a_fresh_global_normaliser_is_measured_on_its_device(is_converted, least, device):
    model = branchformer_pipeline()
    model = (convert(model) if is_converted else model).to(device)
    assert min_input_length(model, torch.randn(1, least).to(device)) == least
    assert model.normalize.glob_mean.numel() == 0
