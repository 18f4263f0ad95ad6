# A full-size joint CTC/attention Branchformer with BPE units, for your own corpus and a GPU.
#     python recipes/ASR/train.py recipes/ASR/hparams/branchformer_large.yaml \
#         --train_csv train.csv --valid_csv valid.csv --test_csv test.csv --precision bf16

seed: 1
__set_seed: !apply:torch.manual_seed [!ref <seed>]
output_folder: !ref results/branchformer_large/<seed>
save_folder: !ref <output_folder>/save
pretrained_folder: !ref <output_folder>/pretrained
tokenizer_file: !ref <save_folder>/<token_type>_<output_neurons>.model
wer_file: !ref <output_folder>/wer_test.txt

# Data. A manifest has ID, duration, wav and the field text_key; $data_root means data_folder.
data_folder: .
data_preparation: null # A module beside train.py, whose prepare(hparams) writes the manifests
data_url: null
train_csv: !PLACEHOLDER
valid_csv: !PLACEHOLDER
test_csv: !PLACEHOLDER
text_key: wrd
sample_rate: 16000
cache_audio: False
num_workers: 4

# Short utterances. Thresholds are in seconds; auto is the least that the model can run.
length_aware: True
fallback: zeros
min_train_duration: 0
min_valid_duration: auto
preflight: True

# Units: char, bpe or unigram
token_type: bpe
output_neurons: 5000
blank_index: 0
bos_index: 1
eos_index: 2

# Training. batch_size applies when dynamic_batching is off.
number_of_epochs: 60
lr: 0.0008
weight_decay: 0.01
muon: False # Muon trains the Transformer's matrices, and the optimizer below all else.
dropout: 0.1
ctc_weight: 0.3
label_smoothing: 0.1
augment: True
max_silence: 0 # Samples. Half the training clips end in a random silence of up to this many.
precision: fp32 # or bf16, fp16
grad_accumulation_factor: 2
ckpt_interval_minutes: 15
avg_checkpoints: 1 # The tested model is the mean of this many best ones.
batch_size: 12
eval_batch_size: 12
dynamic_batching: True
max_batch_length: 300 # Seconds of audio in one batch
dynamic_batch_sampler:
    max_batch_length: !ref <max_batch_length>
    max_batch_ex: 128
    num_buckets: 100

# Search. Short clips may take min_step_limit steps, however few frames they have.
valid_search_interval: 1 # In the epochs between, validation decodes by greedy CTC.
valid_beam_size: 4
test_beam_size: 16
ctc_weight_decode: 0.4
min_step_limit: 10

# Model
n_mels: 80
d_model: 512
nhead: 8
num_encoder_layers: 18
num_decoder_layers: 6
d_ffn: 2048
csgu_linear_units: 3072
kernel_size: 31

compute_features: !new:robust_sb.lobes.features.Fbank
    sample_rate: !ref <sample_rate>
    n_fft: 512
    win_length: 32
    n_mels: !ref <n_mels>
    length_aware: !ref <length_aware>

normalize: !new:robust_sb.processing.features.InputNormalization
    norm_type: global
    update_until_epoch: 2
    length_aware: !ref <length_aware>

CNN: !new:robust_sb.lobes.models.convolution.ConvolutionFrontEnd
    input_shape: [8, 10, !ref <n_mels>]
    num_blocks: 2
    num_layers_per_block: 1
    out_channels: (64, 32)
    kernel_sizes: (3, 3)
    strides: (2, 2)
    residuals: (False, False)
    dropout: !ref <dropout>
    fallback: !ref <fallback>
    length_aware: !ref <length_aware>

Transformer: !new:robust_sb.lobes.models.transformer.TransformerASR.TransformerASR
    input_size: !ref <n_mels> // 4 * 32
    tgt_vocab: !ref <output_neurons>
    d_model: !ref <d_model>
    nhead: !ref <nhead>
    num_encoder_layers: !ref <num_encoder_layers>
    num_decoder_layers: !ref <num_decoder_layers>
    d_ffn: !ref <d_ffn>
    activation: !name:torch.nn.GELU
    encoder_module: branchformer
    attention_type: RelPosMHAXL
    csgu_linear_units: !ref <csgu_linear_units>
    kernel_size: !ref <kernel_size>
    dropout: !ref <dropout>
    normalize_before: True
    causal: False
    fallback: !ref <fallback>
    length_aware: !ref <length_aware>

ctc_lin: !new:speechbrain.nnet.linear.Linear
    input_size: !ref <d_model>
    n_neurons: !ref <output_neurons>

seq_lin: !new:speechbrain.nnet.linear.Linear
    input_size: !ref <d_model>
    n_neurons: !ref <output_neurons>

model: !new:torch.nn.ModuleList
    - [!ref <CNN>, !ref <Transformer>, !ref <ctc_lin>, !ref <seq_lin>]

ctc_cost: !name:robust_sb.nnet.losses.ctc_loss
    blank_index: !ref <blank_index>
    reduction: batchmean

seq_cost: !name:robust_sb.nnet.losses.kldiv_loss
    label_smoothing: !ref <label_smoothing>
    reduction: batchmean

ctc_scorer: !new:robust_sb.decoders.scorer.CTCScorer
    ctc_fc: !ref <ctc_lin>
    blank_index: !ref <blank_index>
    eos_index: !ref <eos_index>

scorer: !new:speechbrain.decoders.scorer.ScorerBuilder
    full_scorers: [!ref <ctc_scorer>]
    weights:
        ctc: !ref <ctc_weight_decode>

valid_search: !new:robust_sb.decoders.S2STransformerBeamSearcher
    modules: [!ref <Transformer>, !ref <seq_lin>]
    bos_index: !ref <bos_index>
    eos_index: !ref <eos_index>
    min_decode_ratio: 0.0
    max_decode_ratio: 1.0
    beam_size: !ref <valid_beam_size>
    using_eos_threshold: False
    length_normalization: True
    scorer: !ref <scorer>
    min_step_limit: !ref <min_step_limit>
    length_aware: !ref <length_aware>

test_search: !new:robust_sb.decoders.S2STransformerBeamSearcher
    modules: [!ref <Transformer>, !ref <seq_lin>]
    bos_index: !ref <bos_index>
    eos_index: !ref <eos_index>
    min_decode_ratio: 0.0
    max_decode_ratio: 1.0
    beam_size: !ref <test_beam_size>
    using_eos_threshold: False
    length_normalization: True
    scorer: !ref <scorer>
    min_step_limit: !ref <min_step_limit>
    length_aware: !ref <length_aware>

# Augmentation
speed_perturb: !new:speechbrain.augment.time_domain.SpeedPerturb
    orig_freq: !ref <sample_rate>
    speeds: [95, 100, 105]

time_drop: !new:robust_sb.augment.freq_domain.SpectrogramDrop
    drop_length_low: 15
    drop_length_high: 25
    drop_count_low: 4
    drop_count_high: 4
    max_share: 0.2

freq_drop: !new:robust_sb.augment.freq_domain.SpectrogramDrop
    drop_length_low: 10
    drop_length_high: 20
    drop_count_low: 2
    drop_count_high: 2
    dim: 2

mask_features: !new:speechbrain.augment.augmenter.Augmenter
    min_augmentations: 2
    max_augmentations: 2
    augmentations: [!ref <time_drop>, !ref <freq_drop>]

# Optimisation. The schedule maps the share of training that is done to a learning rate.
optimizer: !name:torch.optim.AdamW
    lr: !ref <lr>
    betas: (0.9, 0.98)
    weight_decay: !ref <weight_decay>

lr_schedule: !name:numpy.interp
    xp: [0, 0.1, 1]
    fp: [0, !ref <lr>, 0]

epoch_counter: !new:speechbrain.utils.epoch_loop.EpochCounter
    limit: !ref <number_of_epochs>

checkpointer: !new:robust_sb.utils.checkpoints.Checkpointer
    checkpoints_dir: !ref <save_folder>
    recoverables:
        model: !ref <model>
        normalize: !ref <normalize>
        counter: !ref <epoch_counter>

train_logger: !new:speechbrain.utils.train_logger.FileTrainLogger
    save_file: !ref <output_folder>/train_log.txt
