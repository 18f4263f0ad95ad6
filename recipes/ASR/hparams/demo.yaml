# A small CTC Branchformer on the synthetic speech in demo_corpus/. It downloads nothing.
#     python recipes/ASR/train.py recipes/ASR/hparams/demo.yaml

seed: 1
__set_seed: !apply:torch.manual_seed [!ref <seed>]
output_folder: !ref results/demo/<seed>
save_folder: !ref <output_folder>/save
pretrained_folder: !ref <output_folder>/pretrained
tokenizer_file: !ref <save_folder>/<token_type>_<output_neurons>.model
wer_file: !ref <output_folder>/wer_test.txt

# Data
data_folder: recipes/ASR/demo_corpus
data_preparation: null # A module beside train.py, whose prepare(hparams) writes the manifests
data_url: null
train_csv: !ref <data_folder>/train.csv
valid_csv: !ref <data_folder>/valid.csv
test_csv: !ref <data_folder>/test.csv
text_key: wrd
sample_rate: 8000
cache_audio: True
num_workers: 0

# Short utterances. Thresholds are in seconds; auto is the least that the model can run.
length_aware: True
fallback: zeros
min_train_duration: 0
min_valid_duration: auto
preflight: True

# Units: char, bpe or unigram. With so few words, most BPE units are whole ones.
token_type: bpe
output_neurons: 96
blank_index: 0

# Training
number_of_epochs: 30
lr: 0.004
weight_decay: 0.05
muon: False # Muon trains the Transformer's matrices, and the optimizer below all else.
dropout: 0.0
augment: True
max_silence: 0 # Samples. Half the training clips end in a random silence of up to this many.
precision: fp32
ckpt_interval_minutes: 15
avg_checkpoints: 1 # The tested model is the mean of this many best ones.
batch_size: 16
eval_batch_size: 32
dynamic_batching: True
dynamic_batch_sampler:
    max_batch_length: 32
    max_batch_ex: !ref <batch_size>
    bucket_boundaries: [0.4, 0.6, 1.0, 1.3]

# Model
n_mels: 32
d_model: 64
num_encoder_layers: 2
csgu_linear_units: 256
kernel_size: 31

compute_features: !new:robust_sb.lobes.features.Fbank
    sample_rate: !ref <sample_rate>
    n_fft: 256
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
    out_channels: (16, 16)
    kernel_sizes: (3, 3)
    strides: (2, 2)
    residuals: (False, False)
    dropout: !ref <dropout>
    fallback: !ref <fallback>
    length_aware: !ref <length_aware>

Transformer: !new:robust_sb.lobes.models.transformer.TransformerASR.TransformerASR
    input_size: !ref <n_mels> // 4 * 16
    tgt_vocab: !ref <output_neurons>
    d_model: !ref <d_model>
    nhead: 4
    num_encoder_layers: !ref <num_encoder_layers>
    num_decoder_layers: 0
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

model: !new:torch.nn.ModuleList
    - [!ref <CNN>, !ref <Transformer>, !ref <ctc_lin>]

ctc_cost: !name:robust_sb.nnet.losses.ctc_loss
    blank_index: !ref <blank_index>
    reduction: batchmean

# Augmentation
speed_perturb: !new:speechbrain.augment.time_domain.SpeedPerturb
    orig_freq: !ref <sample_rate>
    speeds: [80, 90, 100, 110, 120]

time_drop: !new:robust_sb.augment.freq_domain.SpectrogramDrop
    drop_length_low: 2
    drop_length_high: 6
    drop_count_low: 1
    drop_count_high: 2
    max_share: 0.2

freq_drop: !new:robust_sb.augment.freq_domain.SpectrogramDrop
    drop_length_low: 2
    drop_length_high: 6
    drop_count_low: 1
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
    fused: True

lr_schedule: !name:numpy.interp
    xp: [0, 0.15, 1]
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
