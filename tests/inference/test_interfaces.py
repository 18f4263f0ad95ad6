"""Small models are saved to a folder, loaded by ``from_hparams`` and converted."""

import io
import re
from pathlib import Path
from unittest import mock

import pytest
import sentencepiece
import soundfile
import torch
from hyperpyyaml import load_hyperpyyaml
from speechbrain.inference import ASR, classifiers, speaker
from torch.testing import assert_close

import robust_sb
from tests.zoo import enliven

SIZES = [14000, 300, 1900, 5000, 9599, 9600, 11111]
PRETRAINER = """
pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer
    loadables: {model: !ref <model>, tokenizer: !ref <tokenizer>}
"""
ENCODER = """
tokenizer: !new:sentencepiece.SentencePieceProcessor
features: !new:speechbrain.lobes.features.Fbank {n_mels: 8}
normalize: !new:speechbrain.processing.features.InputNormalization
    {norm_type: sentence, std_norm: False}
CNN: !new:speechbrain.lobes.models.convolution.ConvolutionFrontEnd
    {input_shape: [2, 10, 8], num_blocks: 2, num_layers_per_block: 1, out_channels: [4, 4],
     strides: [2, 2]}
Transformer: !new:speechbrain.lobes.models.transformer.TransformerASR.TransformerASR
    {tgt_vocab: 12, input_size: 8, d_model: 8, nhead: 2, num_encoder_layers: 1, d_ffn: 8,
     num_decoder_layers: 1, csgu_linear_units: 16, encoder_module: branchformer, causal: False}
wrapper: !new:speechbrain.lobes.models.transformer.TransformerASR.EncoderWrapper
    [!ref <Transformer>]
out: !new:speechbrain.nnet.linear.Linear {input_size: 8, n_neurons: 12}
model: !new:torch.nn.ModuleList [[!ref <CNN>, !ref <Transformer>, !ref <out>]]
encoder: !new:speechbrain.nnet.containers.LengthsCapableSequential
    features: !ref <features>
    normalize: !ref <normalize>
    CNN: !ref <CNN>
"""
CTC = """
    wrapper: !ref <wrapper>
    out: !ref <out>
    softmax: !new:torch.nn.LogSoftmax [-1]
modules: {encoder: !ref <encoder>}
"""
GREEDY = "decoding_function: !name:speechbrain.decoders.ctc_greedy_decode {blank_id: 0}"
BEAM = """
decoding_function: !name:speechbrain.decoders.ctc.CTCBeamSearcher
test_beam_search: {blank_index: 0, beam_size: 3}
"""
SEARCH = """
ctc: !new:speechbrain.decoders.scorer.CTCScorer {ctc_fc: !ref <out>, blank_index: 0, eos_index: 2}
decoder: !new:speechbrain.decoders.S2STransformerBeamSearcher
    modules: [!ref <Transformer>, !ref <out>]
    bos_index: 1
    eos_index: 2
    min_decode_ratio: 0.2
    max_decode_ratio: 1.0
    beam_size: 2
    scorer: !new:speechbrain.decoders.scorer.ScorerBuilder
        {full_scorers: [!ref <ctc>], weights: {ctc: 0.4}}
modules: {encoder: !ref <encoder>, transformer: !ref <Transformer>, decoder: !ref <decoder>}
"""
TRANSDUCER = """
    wrapper: !ref <wrapper>
decoder: !new:speechbrain.decoders.transducer.TransducerBeamSearcher
    decode_network_lst:
        - !new:speechbrain.nnet.embedding.Embedding [12, 8]
        - !new:speechbrain.nnet.RNN.GRU {hidden_size: 8, input_size: 8}
    tjoint: !new:speechbrain.nnet.transducer.transducer_joint.Transducer_joint {joint: sum}
    classifier_network: [!ref <out>]
    blank_id: 0
    beam_size: 1
transducer_beam_search: True
modules: {encoder: !ref <encoder>, decoder: !ref <decoder>}
"""
SPEAKER = """
model: !new:speechbrain.lobes.models.{}
modules:
    compute_features: !new:speechbrain.lobes.features.Fbank {{n_mels: 8}}
    mean_var_norm: !new:speechbrain.processing.features.InputNormalization
        {{norm_type: sentence, std_norm: False}}
    embedding_model: !ref <model>
    classifier: !new:torch.nn.Identity
pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer
    loadables: {{model: !ref <model>}}
"""


def load(interface, yaml, folder):
    (folder / "hyperparams.yaml").write_text(yaml)
    torch.save(enliven(load_hyperpyyaml(yaml)["model"]).state_dict(), folder / "model.ckpt")
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b c d e f g h"]),
        model_writer=pieces,
        vocab_size=12,
        minloglevel=2,
    )
    (folder / "tokenizer.ckpt").write_bytes(pieces.getvalue())
    return interface.from_hparams(str(folder), savedir=str(folder / "copy"))


def batch():
    clips = [torch.randn(size) * torch.arange(size).div(300).sin() * 0.1 for size in SIZES]
    wavs = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
    return clips, wavs, torch.tensor(SIZES) / SIZES[0]


@pytest.mark.parametrize(
    ("interface", "rest"),
    [
        (ASR.EncoderASR, CTC + GREEDY),
        (ASR.EncoderASR, CTC + BEAM),
        (ASR.EncoderDecoderASR, "    wrapper: !ref <wrapper>" + SEARCH),
        (ASR.EncoderDecoderASR, SEARCH + "transformer_beam_search: True"),
        (ASR.EncoderDecoderASR, TRANSDUCER),
    ],
    ids=["greedy", "beam", "joint", "joint with its own encode", "transducer"],
)
def test_a_batch_is_transcribed_as_one_file_at_a_time(interface, rest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Some versions link each audio file into the working folder.
    model = load(interface, ENCODER + rest.lstrip("\n") + PRETRAINER, tmp_path)
    clips, wavs, lengths = batch()
    paths = [str(tmp_path / f"{size}.wav") for size in SIZES]
    for path, clip in zip(paths, clips, strict=True):
        soundfile.write(path, clip.numpy(), 16000, "FLOAT")
    stock_alone = [model.transcribe_file(path) for path in paths[-2:]]
    with pytest.raises(RuntimeError, match="Padding size"):
        model.transcribe_file(paths[-3])

    robust_sb.convert(model, length_aware=True)
    words, _ = model.transcribe_batch(wavs, lengths)
    assert words == [model.transcribe_file(path) for path in paths]
    assert words[-2:] == stock_alone
    assert len(set(words)) > 2
    alone = model.encode_batch(clips[3][None], torch.ones(1))[0]
    assert_close(model.encode_batch(wavs, lengths)[3, : len(alone)], alone, rtol=0, atol=1e-4)

    monkeypatch.setattr("robust_sb.swap.packed.SMALL", 0)
    rows, stock_method = [3, 1, 0, 2], interface.transcribe_batch
    with mock.patch.object(interface, "transcribe_batch", autospec=True) as calls:
        calls.side_effect = stock_method
        assert model.transcribe_batch(wavs[rows], lengths[rows])[0] == [words[i] for i in rows]
    assert [call.args[1].size(1) for call in calls.mock_calls] == [14000, 5000, 1900, 300]


def test_the_manuals_policy_for_silence_equals_stock_on_extended_clips(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "policy.md").read_text("utf-8")
    asr = load(ASR.EncoderASR, ENCODER + (CTC + GREEDY).lstrip("\n") + PRETRAINER, tmp_path)
    clips, wavs, lengths = batch()
    extended = [torch.nn.functional.pad(clip, (0, max(9600 - len(clip), 0))) for clip in clips]
    expected = [asr.transcribe_batch(clip[None], torch.ones(1))[0][0] for clip in extended]
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {"asr": asr})
    assert asr.transcribe_batch(wavs, lengths)[0] == expected


@pytest.mark.parametrize("interface", [classifiers.EncoderClassifier, speaker.SpeakerRecognition])
@pytest.mark.parametrize(
    "embedder",
    [
        "ECAPA_TDNN.ECAPA_TDNN {input_size: 8, channels: [8, 8, 8, 8, 24], lin_neurons: 4}",
        "Xvector.Xvector {in_channels: 8, tdnn_channels: [8, 8, 8, 8, 8], lin_neurons: 4}",
    ],
)
def test_a_batch_is_embedded_as_one_clip_at_a_time(interface, embedder, tmp_path, monkeypatch):
    model = load(interface, SPEAKER.format(embedder), tmp_path)
    clips, wavs, lengths = batch()
    stock_alone = torch.cat([model.encode_batch(clip) for clip in clips[2:]])
    assert (model.encode_batch(wavs, lengths)[2:] - stock_alone).abs().max() > 1e-3

    embeddings = robust_sb.convert(model, length_aware=True).encode_batch(wavs, lengths)
    alone = torch.cat([model.encode_batch(clip) for clip in clips])
    assert_close(embeddings, alone, rtol=0, atol=1e-4)
    assert_close(embeddings[2:], stock_alone, rtol=0, atol=1e-4)
    monkeypatch.setattr("robust_sb.swap.packed.SMALL", 0)
    assert_close(model.encode_batch(wavs[:4], lengths[:4]), alone[:4], rtol=0, atol=1e-4)
