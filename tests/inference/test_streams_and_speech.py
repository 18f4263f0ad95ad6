"""Streaming recognition and text to speech. The oracle is stock on each row alone."""

import copy
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from speechbrain import inference as sb
from speechbrain.decoders import transducer
from speechbrain.lobes import features
from speechbrain.lobes.models import Tacotron2
from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
from speechbrain.lobes.models.transformer.TransformerASR import EncoderWrapper, TransformerASR
from speechbrain.nnet import RNN, containers, embedding
from speechbrain.nnet.transducer.transducer_joint import Transducer_joint
from speechbrain.utils.dynamic_chunk_training import DynChunkTrainConfig
from speechbrain.utils.filter_analysis import stack_filter_properties
from torch.testing import assert_close

from robust_sb import convert
from tests.inference.test_other_interfaces import assert_rows
from tests.zoo import CASES, enliven


def streaming():
    fbank = features.Fbank(n_mels=8, n_fft=512, win_length=32)
    cnn = ConvolutionFrontEnd((2, 10, 8), 2, 1, (4, 4), (3, 3), (2, 2), residuals=(False, False))
    front = containers.LengthsCapableSequential(fbank, cnn).eval()
    properties = stack_filter_properties([fbank, cnn])
    options = {"encoder_module": "conformer", "attention_type": "RelPosMHAXL", "kernel_size": 5}
    model = TransformerASR(5, 8, 8, 2, 1, 0, 16, normalize_before=True, causal=False, **options)
    prediction = [embedding.Embedding(5, 8), RNN.GRU(8, input_size=8)]
    classifier = torch.nn.Linear(8, 5)
    classifier.bias.data[0] = -1  # Or every frame would get the blank.
    search = transducer.TransducerBeamSearcher(prediction, Transducer_joint(), [classifier], 0, 1)
    hparams = {
        "fea_streaming_extractor": features.StreamingFeatureWrapper(front, properties),
        "make_decoder_streaming_context": transducer.TransducerGreedySearcherStreamingContext,
        "decoding_function": partial(type(search).transducer_greedy_decode_streaming, search),
        "make_tokenizer_streaming_context": list,
        "tokenizer_decode_streaming": lambda _, tokens, __: "".join(map(str, tokens)),
        "tokenizer": None,
    }
    modules = {"enc": EncoderWrapper(enliven(model)), "proj_enc": torch.nn.Linear(8, 8)}
    return sb.ASR.StreamingASR(modules, hparams, {"device": "cpu"})


def test_streams_whose_last_chunks_differ_get_what_each_gets_alone(caplog):
    stock, config = streaming(), DynChunkTrainConfig(8, 2)
    ours, size = convert(copy.deepcopy(stock)), stock.get_chunk_size_frames(config)
    chunks = torch.randn(4, 2, size)
    counts = [[size, size], [size, 2500], [3100, 0], [size, size]]  # Last comes the final padding.
    context = ours.make_streaming_context(config)
    alone = [stock.make_streaming_context(config) for _ in range(2)]
    for chunk, sizes in zip(chunks, counts, strict=True):
        states = ours.encode_chunk(context, chunk, torch.tensor(sizes) / size)
        words = ours.decode_chunk(context, states)[0]
        for row, count in enumerate(sizes):
            expected = [""]
            if count:
                own = stock.encode_chunk(alone[row], chunk[row : row + 1, :count])
                assert_close(states[row, : own.size(1)], own[0], rtol=1e-4, atol=1e-4)
                expected = stock.decode_chunk(alone[row], own)[0]
            assert words[row] == expected[0]
    assert any(words) and not caplog.messages


def test_each_text_gets_the_spectrogram_that_tacotron_gives_it_alone():
    sizes = "symbols_embedding_dim encoder_embedding_dim attention_rnn_dim attention_dim"
    sizes += " decoder_rnn_dim prenet_dim postnet_embedding_dim n_mel_channels"
    model = Tacotron2.Tacotron2(**dict.fromkeys(sizes.split(), 8), max_decoder_steps=6)
    hparams = {"model": model, "text_to_sequence": lambda text, _: [ord(c) % 64 for c in text]}
    stock = sb.TTS.Tacotron2({"model": model}, hparams, {"device": "cpu"})
    ours, texts = convert(copy.deepcopy(stock)), ["a longer text", "short"]
    with mock.patch.object(Tacotron2.F, "dropout", lambda x, *_, **__: x):
        alone = [stock.encode_text(text) for text in texts]
        for place, output in enumerate(ours.encode_batch(texts)):
            assert_rows(output, [each[place] for each in alone])
        with pytest.raises(AssertionError):
            assert_rows(stock.encode_batch(texts)[0], [each[0] for each in alone])


def test_fastspeech_converts_the_model_that_it_keeps_in_its_hparams():
    case = CASES["FastSpeech2"]
    stock = sb.TTS.FastSpeech2.__new__(sb.TTS.FastSpeech2)  # Its constructor downloads a model.
    torch.nn.Module.__init__(stock)
    stock.hparams = SimpleNamespace(model=enliven(case.build("speechbrain")).eval())
    stock.hparams.model.durPred.linear.w.bias.data.fill_(1.5)
    ours, tokens = convert(copy.deepcopy(stock)), torch.randint(1, 5, (2, 12))
    tokens[1, 7:] = 0
    alone = [stock.encode_batch(tokens[:1])[0], stock.encode_batch(tokens[1:, :7])[0]]
    assert_rows(ours.encode_batch(tokens)[0], alone)
