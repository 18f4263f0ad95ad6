import pytest
import speechbrain as sb
import torch
from speechbrain.lobes.features import MFCC, Fbank
from speechbrain.lobes.models.transformer.TransformerASR import EncoderWrapper
from speechbrain.processing.features import InputNormalization
from torch.testing import assert_close

from robust_sb import Conv1d, PadWithSilence, convert
from robust_sb.lobes.models.convolution import ConvolutionFrontEnd
from robust_sb.nnet.containers import LengthsCapableSequential
from robust_sb.testing import assert_batch_invariant
from tests.zoo import CASES, FRONT_END, enliven

SAMPLES = torch.tensor([12000, 1, 160, 799, 800, 1000, 1130, 1300, 9599, 9600, 10001])


def stock_pipeline(features, encoder="branchformer-RelPosMHAXL"):
    return enliven(
        sb.nnet.containers.LengthsCapableSequential(
            features=features,
            normalize=InputNormalization(norm_type="sentence", std_norm=False),
            CNN=CASES["ConvolutionFrontEnd"].build("speechbrain"),
            encoder=EncoderWrapper(CASES[encoder].build("speechbrain")),
        )
    ).eval()


@pytest.mark.parametrize("encoder", ["branchformer-RelPosMHAXL", "conformer-regularMHA"])
@pytest.mark.parametrize(
    "features",
    [lambda: Fbank(n_mels=8), lambda: MFCC(n_mels=8, n_mfcc=8, deltas=False, context=False)],
)
def test_waveform_to_encoder_equals_stock_alone_with_exact_lengths(features, encoder):
    theirs = stock_pipeline(features(), encoder)
    ours = convert(stock_pipeline(features(), encoder), length_aware=True)
    x, lengths = torch.randn(len(SAMPLES), 12000), SAMPLES / 12000
    y, y_lengths = ours.forward_with_lengths(x, lengths)
    counts = (y_lengths * y.size(1)).round().long()
    assert counts.tolist() == (SAMPLES // 640 + 1).tolist()
    assert not torch.equal(counts, (lengths * y.size(1)).round().long())
    for row in (0, 9, 10):
        alone = theirs(x[row : row + 1, : SAMPLES[row]], torch.ones(1))
        assert_close(y[row, : counts[row]], alone[0], rtol=0, atol=1e-4)
    assert_batch_invariant(ours, x, lengths, fill=float("nan"), gradients=False)


def test_converted_container_gives_stocks_batched_output_by_default():
    x, lengths = torch.randn(2, 12000), torch.tensor([1.0, 0.4])
    expected = stock_pipeline(Fbank(n_mels=8))(x, lengths)
    assert_close(convert(stock_pipeline(Fbank(n_mels=8)))(x, lengths), expected)


def test_top_db_counts_from_the_peak_of_the_rows_own_frames():
    x = torch.zeros(2, 3200)
    x[:, 1590:1599] = 1  # A click that the frame after the row's last one hears best.
    assert_batch_invariant(convert(Fbank(), length_aware=True), x, torch.tensor([1, 1599 / 3200]))


def test_container_takes_length_awareness_from_a_layer_and_passes_it_to_appended_ones():
    chain = LengthsCapableSequential(
        Fbank(n_mels=4), Conv1d(4, 5, in_channels=4, length_aware=True)
    )
    chain.append(sb.nnet.CNN.Conv1d(4, 3, in_channels=4, stride=2))
    assert all(layer.length_aware for layer in chain.values())
    assert_batch_invariant(chain, torch.randn(2, 1600), torch.tensor([1.0, 0.33]))


def test_container_infers_input_shapes_for_robust_classes():
    chain = LengthsCapableSequential(input_shape=(2, 3, 5))
    chain.append(Conv1d, out_channels=4, kernel_size=31, fallback="replicate")
    chain.append(sb.nnet.linear.Linear, n_neurons=2)
    assert chain(torch.randn(2, 3, 5)).shape == (2, 3, 2)
    assert chain["0"].fallback == "replicate"


def test_front_end_builds_from_an_input_shape_that_is_too_short_for_stock():
    front_end = ConvolutionFrontEnd((2, 1, 8), **FRONT_END)
    assert front_end(torch.randn(2, 1, 8)).shape == (2, 1, 2, 4)


class EveryOther(torch.nn.Module):
    def forward(self, x):
        return x[:, ::2]


@pytest.mark.parametrize(
    "layer",
    [
        EveryOther(),
        torch.nn.Sequential(EveryOther()),
        Conv1d(2, 3, in_channels=10, skip_transpose=True),
    ],
)
def test_a_layer_that_cannot_be_followed_is_named(layer):
    container = LengthsCapableSequential(layer, length_aware=False)
    with pytest.raises(ValueError, match=r"Cannot follow lengths through (EveryOther|Conv1d)"):
        container.forward_with_lengths(torch.ones(2, 10, 4), torch.ones(2))


def test_pooling_over_time_by_a_negative_axis_is_counted():
    model = LengthsCapableSequential(
        sb.nnet.pooling.Pooling1d("max", 2, pool_axis=-2), length_aware=True
    )
    y, lengths = model.forward_with_lengths(torch.randn(2, 12, 4), torch.tensor([1.0, 7 / 12]))
    assert (lengths * y.size(1)).round().tolist() == [6, 3]


def test_a_users_layer_is_followed_once_it_tells_its_output_frames():
    layer = EveryOther()
    layer.output_frames = lambda num_frames: (num_frames + 1) // 2
    chain = LengthsCapableSequential(layer)
    _, lengths = chain.forward_with_lengths(torch.ones(2, 10, 4), torch.tensor([1.0, 0.3]))
    assert_close(lengths, torch.tensor([1.0, 0.4]))


@pytest.mark.parametrize("size", [0, 500, 3000])
def test_silence_extends_short_rows_and_counts_as_speech(size):
    x, lengths = torch.randn(2, size), torch.tensor([1.0, 0.2])
    chain = LengthsCapableSequential(PadWithSilence(1600), Fbank(n_mels=4))
    y, y_lengths = chain.forward_with_lengths(x, lengths)
    clip = torch.nn.functional.pad(x[1:, : size // 5], (0, 1600 - size // 5))
    assert (y_lengths * y.size(1)).round().tolist() == [max(size, 1600) // 160 + 1, 11]
    assert_close(y[1:, :11], Fbank(n_mels=4)(clip))
    assert torch.equal(chain(x, lengths), y)


@pytest.mark.parametrize("min_samples", [0.6, 0, -5, float("nan")])
def test_silence_refuses_what_is_not_a_count_of_samples(min_samples):
    with pytest.raises(ValueError, match="multiply the seconds by the sample rate"):
        PadWithSilence(min_samples)
