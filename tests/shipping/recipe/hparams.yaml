__seed: !apply:torch.manual_seed [0]
task: ctc
data_folder: !PLACEHOLDER
output_folder: !PLACEHOLDER
save_folder: !ref <output_folder>/save
sample_rate: 16000  # The files have 8000, and nothing resamples them.
number_of_epochs: 3
labels: ["<blank>", a, b, c, " "]
separator: ""
width: 8

compute_features: !new:speechbrain.lobes.features.Fbank {n_mels: !ref <width>}
normalize: !new:speechbrain.processing.features.InputNormalization {norm_type: global}
wav2vec2: null
embedder: !new:custom_model.Embedder [!ref <width>, !ref <width>]
encoder: !new:speechbrain.nnet.CNN.Conv1d {in_channels: !ref <width>, out_channels: 8, kernel_size: 3}
head: !new:speechbrain.nnet.linear.Linear {input_size: 8, n_neurons: 5}

embedding: !new:speechbrain.nnet.embedding.Embedding {num_embeddings: 5, embedding_dim: 8}
decoder: !new:speechbrain.nnet.RNN.AttentionalRNNDecoder
    {rnn_type: gru, attn_type: content, hidden_size: 8, attn_dim: 4, num_layers: 1, enc_dim: 8, input_size: 8}
lm: !new:speechbrain.lobes.models.RNNLM.RNNLM
    {output_neurons: 5, embedding_dim: 4, rnn_layers: 1, rnn_neurons: 4, dnn_neurons: 4, return_hidden: True}
lm_scorer: !new:speechbrain.decoders.scorer.RNNLMScorer [!ref <lm>]
search: !new:speechbrain.decoders.S2SRNNBeamSearcher
    embedding: !ref <embedding>
    decoder: !ref <decoder>
    linear: !ref <head>
    bos_index: 0
    eos_index: 0
    min_decode_ratio: 0.2
    max_decode_ratio: 0.4
    beam_size: 2
    scorer: !new:speechbrain.decoders.scorer.ScorerBuilder
        full_scorers: [!ref <lm_scorer>]
        weights: {rnnlm: 0.3}
predictor: !new:speechbrain.nnet.RNN.GRU {hidden_size: 8, input_size: 8}
transduce: !new:speechbrain.decoders.transducer.TransducerBeamSearcher
    decode_network_lst: [!ref <embedding>, !ref <predictor>]
    tjoint: !new:speechbrain.nnet.transducer.transducer_joint.Transducer_joint
    classifier_network: [!ref <head>]
    blank_id: 0
    beam_size: 1

modules:
    normalize: !ref <normalize>
    wav2vec2: !ref <wav2vec2>
    embedder: !ref <embedder>
    encoder: !ref <encoder>
    head: !ref <head>
model: !new:torch.nn.ModuleList [[!ref <encoder>, !ref <head>, !ref <embedding>, !ref <decoder>, !ref <predictor>]]
Adam: !name:torch.optim.Adam {lr: 0.03}
error_stats: !name:speechbrain.utils.metric_stats.MetricStats
    metric: !name:speechbrain.nnet.losses.classification_error {reduction: batch}
epoch_counter: !new:speechbrain.utils.epoch_loop.EpochCounter {limit: !ref <number_of_epochs>}
checkpointer: !new:speechbrain.utils.checkpoints.Checkpointer
    checkpoints_dir: !ref <save_folder>
    recoverables:
        model: !ref <model>
        embedder: !ref <embedder>
        normalizer: !ref <normalize>
        counter: !ref <epoch_counter>
