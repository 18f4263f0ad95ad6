"""Each interface is built of small modules. Its converted batch must equal stock on each clip."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import soundfile
import torch
from speechbrain import inference as sb
from speechbrain.dataio.encoder import CategoricalEncoder
from speechbrain.decoders import S2SRNNGreedySearcher
from speechbrain.inference import SLU, enhancement, interpretability, metrics
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models import CRDNN, HifiGAN, MetricGAN, conv_tasnet
from speechbrain.nnet import CNN, RNN, containers, embedding, linear, normalization, pooling
from speechbrain.processing import features, signal_processing
from torch import nn
from torch.testing import assert_close

from robust_sb import carry, convert, lengths_of
from tests.zoo import CASES, HIFIGAN, enliven

SIZES = [3200, 1000, 1000, 1777]


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, *_, **__):
        return self.function(x)


def pair(interface, modules, length_aware=True, **hparams):
    for module in modules.values():
        enliven(module)
    stock = interface(modules, hparams | modules, {"device": "cpu"})
    return stock, convert(copy.deepcopy(stock), length_aware=length_aware)


def batch(sizes=SIZES):
    clips = [torch.randn(1, size) * (row + 1) / 10 for row, size in enumerate(sizes)]
    wavs = nn.utils.rnn.pad_sequence([clip[0] for clip in clips], True, torch.nan)
    return clips, wavs, torch.tensor(sizes) / sizes[0]


def assert_rows(batched, alone):
    for row, expected in enumerate(alone):
        own = batched[row][tuple(slice(size) for size in expected.shape[1:])]
        assert_close(own, expected[0], rtol=1e-4, atol=1e-4)


def write(folder, audio):
    soundfile.write(folder / "clip.wav", audio.numpy(), 16000, "FLOAT")
    return str(folder / "clip.wav")


def labels():
    encoder = CategoricalEncoder()
    encoder.update_from_iterable("abc")
    encoder.expect_len(3)
    return encoder


def sentence_norm():
    return features.InputNormalization(norm_type="sentence", std_norm=False)


def detectors(length_aware=True):
    cnn = containers.Sequential(
        normalization.LayerNorm,
        partial(CRDNN.CNN_Block, channels=2, kernel_size=(3, 3)),
        input_shape=[None, None, 8],
    )
    modules = {"compute_features": Fbank(n_mels=8), "mean_var_norm": sentence_norm(), "cnn": cnn}
    modules |= {"rnn": RNN.GRU(4, input_size=8, bidirectional=True), "dnn": nn.Linear(8, 1)}
    return pair(
        sb.VAD, modules, length_aware, sample_rate=16000, time_resolution=0.01, device="cpu"
    )


def test_speech_probabilities_are_those_of_each_clip_alone(caplog):
    (stock, ours), (clips, wavs, lengths) = detectors(), batch([16000, 4800])
    assert_rows(ours(wavs, lengths), [stock(clip) for clip in clips])
    assert not caplog.messages
    assert ours(torch.zeros(1)).isfinite().all()


def test_segments_too_short_to_judge_are_dropped_and_counted(tmp_path, caplog):
    stock, ours = detectors(False)
    path = write(tmp_path, torch.randn(8000) * torch.arange(8000).div(400).sin())
    segments = torch.tensor([[0.0, 159 / 16000], [0.1, 0.4], [0.45, 0.45], [0.499, 0.6]])
    with pytest.raises(RuntimeError, match="maximum size"):
        stock.energy_VAD(path, segments)
    assert_close(ours.energy_VAD(path, segments), stock.energy_VAD(path, segments[1:2]))
    assert "dropped 3 of 4 segments" in caplog.text
    assert_close(ours.double_check_speech_segments(segments, path, 0.0), segments[[0, 1, 3]])


@pytest.mark.parametrize("size", [1, 159, 200, 8000])
def test_a_silent_file_of_any_length_has_no_speech(size, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    stock, ours = detectors()
    path = write(tmp_path, torch.zeros(size))
    options = {"small_chunk_size": 1, "activation_th": 0.0, "deactivation_th": 0.0}
    segments = ours.get_speech_segments(path, apply_energy_VAD=True, **options)
    assert len(segments) == 0
    ours.save_boundaries(segments, tmp_path / "out.txt", audio_file=path)
    stock.save_boundaries(torch.tensor([[size / 16000, 1.0]]))
    printed, expected, _ = capsys.readouterr().out.splitlines()
    assert printed == expected == (tmp_path / "out.txt").read_text().strip()


def separators(kind, length_aware=True):
    model = CASES["SepformerWrapper"].build("speechbrain")
    modules = dict(model.named_children())
    if kind == "Conv-TasNet":
        modules["masknet"] = conv_tasnet.MaskNet(8, 4, 4, 3, 2, 1, 2)
    return pair(sb.SepformerSeparation, modules, length_aware, num_spks=2, sample_rate=16000)


@pytest.mark.parametrize("kind", ["SepFormer", "Conv-TasNet"])
def test_a_batch_is_separated_as_one_clip_at_a_time(kind, caplog):
    (stock, ours), (clips, wavs, lengths) = separators(kind), batch([400, 130, 130, 251])
    for separated in ours.separate_batch(wavs, lengths), ours(carry(wavs, lengths)):
        assert_rows(separated, [stock(clip) for clip in clips])
        assert not separated[1, 130:].any()
    assert caplog.messages == []
    assert ours(wavs[:2], [1 / 400, 0.0]).isfinite().sum() == 2 * 400 * 2
    ours(wavs)
    assert "got 4 rows and no lengths" in caplog.text


def test_a_silent_file_is_separated_into_silence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stock, ours = separators("SepFormer", False)
    path = write(tmp_path, torch.zeros(300))
    assert stock.separate_file(path).isnan().all()
    assert torch.equal(ours.separate_file(path), torch.zeros(1, 300, 2))
    write(tmp_path, torch.randn(300))
    assert_close(ours.separate_file(path), stock.separate_file(path))


def enhancers(kind, length_aware=True):
    if kind == "waveform":
        model = nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 1, 9), nn.GroupNorm(1, 1))
        model.append(Lambda(lambda x: (nn.functional.pad(x[:, 0], (4, 4)), None)))
        return pair(sb.WaveformEnhancement, {"enhance_model": model}, length_aware)
    if kind == "diffusion":
        if not hasattr(enhancement, "SGMSEEnhancement"):
            pytest.skip("This SpeechBrain has no such interface.")
        model = nn.Module()
        model.enhance = lambda spectrum, **_: spectrum / spectrum.abs().mean()
        hparams = {"sample_rate": 16000, "n_fft": 30, "hop_length": 8, "window_type": "hann"}
        hparams |= {"transform_type": "log", "spec_factor": 1.0, "sampling": {}}
        return pair(enhancement.SGMSEEnhancement, {"score_model": model}, length_aware, **hparams)
    stft, istft = features.STFT(16000), features.ISTFT(16000)
    return pair(
        sb.SpectralMaskEnhancement,
        {"enhance_model": Lambda(lambda x: (x - x.mean(1, keepdim=True)).sigmoid())},
        length_aware,
        compute_stft=stft,
        spectral_magnitude=partial(features.spectral_magnitude, power=0.5),
        resynth=partial(signal_processing.resynthesize, stft=stft, istft=istft),
    )


@pytest.mark.parametrize("kind", ["mask", "waveform", "diffusion"])
def test_a_batch_is_enhanced_as_one_clip_at_a_time_from_one_sample_up(kind):
    (stock, ours), (clips, wavs, lengths) = enhancers(kind), batch()
    assert_rows(ours.enhance_batch(wavs, lengths), [stock.enhance_batch(clip) for clip in clips])
    stock, ours = enhancers(kind, False)
    wavs = wavs.nan_to_num()
    assert_close(ours.enhance_batch(wavs, lengths), stock.enhance_batch(wavs, lengths))
    assert ours.enhance_batch(torch.ones(2, 1)).isfinite().tolist() == [[True], [True]]


def test_enhanced_silence_is_silent():
    stock, ours = enhancers("mask", False)
    assert stock.enhance_batch(torch.zeros(1, 1600)).abs().max() > 0.9
    assert not ours.enhance_batch(torch.zeros(1, 1600)).any()


def vocoders(interface, build):
    """Weight normalisation cannot be copied, so each of the two is built from the seed."""
    built = []
    for _ in range(2):
        torch.manual_seed(0)
        built.append(interface({}, {"generator": build().eval()}, {"device": "cpu"}))
    return built[0], convert(built[1], length_aware=True)


def test_a_batch_of_spectrograms_is_decoded_as_one_at_a_time():
    stock, ours = vocoders(sb.HIFIGAN, partial(HifiGAN.HifiganGenerator, **HIFIGAN))
    mel, counts = torch.randn(3, 8, 30), [30, 10, 1]
    alone = [stock.decode_batch(mel[row : row + 1, :, :n]) for row, n in enumerate(counts)]
    assert_rows(ours.decode_batch(mel, counts), alone)
    assert_rows(ours(carry(mel, torch.tensor(counts) / 30, 2)), alone)
    masked = ours.decode_batch(mel, counts, 16)
    assert_close(masked[1, :, :160], alone[1][0, :, :160])
    assert not masked[1, :, 160:].any()
    assert_close(ours.decode_batch(mel[0]), stock.decode_batch(mel[0]))
    with pytest.raises(ValueError, match="has 30 frames"):
        ours.decode_batch(mel, [480, 160, 16])


def test_diffusion_is_conditioned_on_each_rows_own_frames():
    def inference(scale, condition, **_):
        return condition.mean((1, 2))[:, None].expand(-1, condition.size(2) * scale).clone()

    diffusion = SimpleNamespace(inference=inference)
    stock, ours = pair(sb.DiffWaveVocoder, {}, diffusion=diffusion, diffwave=nn.Identity())
    mel = torch.randn(2, 8, 30)
    expected = stock.decode_batch(mel[1:, :, :10], 4, torch.tensor([10]))
    assert_close(ours.decode_batch(mel, 4, [30, 10])[1:, :, :40], expected)


@pytest.mark.parametrize("duration_predictor", [False, True])
def test_units_are_decoded_from_one_up_and_in_any_batch(duration_predictor):
    options = {"embedding_dim": 8, "duration_predictor": duration_predictor, **HIFIGAN}
    stock, ours = vocoders(sb.UnitHIFIGAN, partial(HifiGAN.UnitHifiganGenerator, **options))
    codebooks = (1,) * hasattr(stock.hparams.generator, "pooling_type")
    units = torch.randint(50, (3, 10, *codebooks))
    alone = [stock.decode_unit(units[row, :n])[None] for row, n in enumerate((10, 5, 5))]
    assert_rows(ours.decode_batch(units, lengths=[1.0, 0.5, 0.5]), alone)
    assert_rows(ours.decode_batch(units[1:, :5]), alone[1:])
    assert ours.decode_unit(units[0, :1]).size(1) >= 16


def image_classifier():
    network = nn.Sequential(Lambda(lambda x: x[:, None]), nn.Conv2d(1, 3, (3, 1)))
    modules = {"compute_stft": features.STFT(16000), "embedding_model": network}
    return modules | {"classifier": nn.Linear(3, 3)}


def test_sounds_are_classified_as_one_at_a_time_from_one_sample_up(caplog):
    hparams = {"spec_mag_power": 0.5, "use_melspectra": False, "label_encoder": labels()}
    stock, ours = pair(sb.AudioClassifier, image_classifier(), **hparams)
    clips, wavs, lengths = batch()
    found, alone = ours(wavs, lengths), [stock(clip) for clip in clips]
    assert_close(found[:3], [torch.cat([row[i] for row in alone]) for i in range(3)])
    assert found[3] == [row[3][0] for row in alone]
    assert_close(ours(clips[0][:, :1])[0], stock(nn.functional.pad(clips[0][:, :1], (0, 319)))[0])
    assert "needs 320 frames or samples" in caplog.text


def test_sounds_are_interpreted_as_one_at_a_time():
    modules = image_classifier() | {"compute_istft": features.ISTFT(16000), "psi": nn.Module()}
    modules["psi"].decoder = nn.Conv2d(3, 1, 1)
    hparams = {"spec_mag_power": 0.5, "use_vq": False, "use_mask_output": False, "mask_th": 0.9}
    stock, ours = pair(
        interpretability.PIQAudioInterpreter, modules, label_encoder=labels(), **hparams
    )
    clips, wavs, lengths = batch()
    (sound, names), alone = ours(wavs, lengths), [stock.interpret_batch(clip) for clip in clips]
    assert_rows(sound, [row[0] for row in alone])
    assert names == [[row[1][0][0] for row in alone]]


def test_each_source_is_rated_against_its_own_mixture():
    modules = {"encoder": nn.Conv1d(2, 2, 3), "encoder_out": nn.Linear(4, 1)}
    hparams = {"stat_pooling": pooling.StatisticsPooling(), "snrmin": 0, "snrmax": 1}
    stock, ours = pair(metrics.SNREstimator, modules, **hparams)
    (clips, wavs, lengths), sources = batch(), torch.randn(4, SIZES[0], 2)
    alone = [stock(clip, sources[i : i + 1, : clip.size(1)]) for i, clip in enumerate(clips)]
    assert_close(ours.estimate_batch(wavs, sources, lengths), torch.cat(alone), rtol=0, atol=1e-3)
    silence = torch.zeros(1, 900), torch.zeros(1, 900, 2)
    stock.hparams.separation_norm_type = ours.hparams.separation_norm_type = "stnorm"
    assert ours.estimate_batch(*silence).isfinite().all() and stock(*silence).isnan().all()


def test_metricgan_enhances_with_no_lengths():
    stock = enhancers("mask")[0]
    stock.mods.enhance_model = MetricGAN.EnhancementGenerator(201, 4, 1)
    stock.mods.enhance_model.linear1 = nn.Linear(8, 300)
    stock.mods.enhance_model.linear2 = nn.Linear(300, 201)
    stock.mods.enhance_model.Learnable_sigmoid = nn.Sigmoid()
    ours, x = convert(copy.deepcopy(stock)), torch.randn(1, 3200)
    assert_close(ours.enhance_batch(x), stock.enhance_batch(x, torch.ones(1)))


def test_mel_spectrograms_are_embedded_as_one_at_a_time_from_one_sample_up():
    modules = {"normalizer": sentence_norm()}
    modules["embedding_model"] = CASES["ECAPA_TDNN"].build("speechbrain")
    mel = {"sample_rate": 16000, "hop_length": 16, "win_length": 64, "n_fft": 64, "power": 1}
    mel |= {"n_mel_channels": 8, "mel_fmin": 0, "mel_fmax": 8000, "mel_normalized": False}
    mel |= {"norm": "slaney", "mel_scale": "slaney", "dynamic_range_compression": True}
    (stock, ours), x = pair(sb.MelSpectrogramEncoder, modules, **mel), torch.randn(2, 8, 30)
    alone = [stock.encode_mel_spectrogram(x[0]), stock.encode_mel_spectrogram(x[1, :, :15])]
    assert_rows(ours.encode_mel_spectrogram_batch(x, [1.0, 0.5]), alone)
    assert_close(ours.encode_waveform(x.flatten()), stock.encode_waveform(x.flatten()))
    assert ours.encode_waveform(torch.zeros(1)).isfinite().all()


def encoder():
    conv = CNN.Conv1d(8, 3, in_channels=8, stride=2)
    return containers.LengthsCapableSequential(Fbank(n_mels=8), sentence_norm(), conv)


def searcher():
    decoder = RNN.AttentionalRNNDecoder("gru", "content", 8, 8, 1, 8, 8)
    parts = embedding.Embedding(9, 8), decoder, linear.Linear(9, input_size=8)
    ratios = {"min_decode_ratio": 0, "max_decode_ratio": 1}
    search = S2SRNNGreedySearcher(*parts, bos_index=0, eos_index=1, **ratios)
    parts[2].w.bias.data[1] = -9
    return search


@pytest.mark.parametrize("name", ["WaveformEncoder", "EncoderDecoderS2UT", "EndToEndSLU"])
def test_a_batch_is_encoded_and_searched_as_one_clip_at_a_time(name, monkeypatch):
    modules, tokenizer = {"encoder": encoder(), "decoder": searcher()}, {"decode_ids": str}
    hparams = {"sample_rate": 16000, "tokenizer": SimpleNamespace(**tokenizer)}
    if name == "EndToEndSLU":
        recogniser = sb.EncoderDecoderASR(modules, hparams, {"device": "cpu"})
        monkeypatch.setattr(SLU.EncoderDecoderASR, "from_hparams", lambda **_: recogniser)
        modules = {"slu_enc": CNN.Conv1d(8, 3, in_channels=8), "beam_searcher": searcher()}
    stock, ours = pair(getattr(sb, name), modules, asr_model_source="", **hparams)
    (clips, wavs, lengths), one = batch([6400, 4000, 4777]), torch.ones(1)
    assert_rows(ours.encode_batch(wavs, lengths), [stock.encode_batch(clip, one) for clip in clips])
    if name == "EndToEndSLU":
        assert ours(wavs, lengths)[1] == [ours(clip, one)[1][0] for clip in clips]
    elif name == "EncoderDecoderS2UT":
        alone = [ours.translate_batch(clip, one)[0] for clip in clips]
        assert ours.translate_batch(wavs, lengths) == alone


def test_emotions_end_where_each_row_does():
    modules = {"input_norm": sentence_norm(), "wav2vec2": Fbank(n_mels=8)}
    modules["output_mlp"] = nn.Linear(8, 3)
    hparams = {"avg_pool": pooling.Pooling1d("avg", 2), "log_softmax": nn.LogSoftmax(-1)}
    hparams |= {"label_encoder": labels(), "stride": 2, "window_length": 2}
    stock, ours = pair(sb.Speech_Emotion_Diarization, modules, **hparams)
    clips, wavs, lengths = batch()
    alone = {i: stock(clip, torch.ones(1), [i])[i] for i, clip in enumerate(clips)}
    assert ours(wavs, lengths, list(alone)) == alone
    assert len(ours(torch.zeros(1, 1), None, ["click"])["click"]) == 1


def test_whisper_finds_the_lengths_on_its_audio():
    whisper, seen = nn.Module(), []
    whisper.tokenizer = SimpleNamespace(set_prefix_tokens=lambda *_: None, prefix_tokens=[1])
    whisper._get_mel = whisper.forward_encoder = lambda x: seen.append(lengths_of(x)) or x
    decoder = nn.Module()
    decoder.set_decoder_input_tokens = lambda _: None
    modules = {"whisper": whisper, "decoder": decoder}
    ours = pair(sb.WhisperASR, modules, language="en", sample_rate=16000)[1]
    _, wavs, lengths = batch()
    assert type(ours.encode_batch(wavs, lengths)) is torch.Tensor
    assert_close(seen[0], lengths)


@pytest.mark.skipif(not hasattr(sb, "SpeechLLMASR"), reason="This SpeechBrain has none.")
def test_a_language_models_prompt_follows_each_rows_own_audio():
    class Tokenizer:
        convert_tokens_to_ids, batch_decode = staticmethod(len), staticmethod(lambda ids, **_: ids)

        def __call__(self, *_, **__):
            return SimpleNamespace(input_ids=torch.tensor([1, 2]))

    llm, table = nn.Module(), nn.Embedding(30, 8)
    llm.tokenizer, llm.model = Tokenizer(), SimpleNamespace(get_input_embeddings=lambda: table)
    modules = {"llm": llm, "normalize": sentence_norm(), "speech_encoder": encoder()}
    modules |= {"feat_downsampler": nn.Identity(), "proj": nn.Identity()}
    modules["searcher"] = Lambda(lambda x: (x.argmax(2).tolist(),))
    stock, ours = pair(sb.SpeechLLMASR, modules, bos_index=0, eos_index=1, prompt="")
    clips, wavs, lengths = batch()
    assert ours(wavs, lengths)[1] == [stock(clip, torch.ones(1))[1][0] for clip in clips]
