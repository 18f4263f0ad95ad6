# A small joint CTC/attention Branchformer on AN4, which trains on a CPU.
#     python recipes/ASR/train.py recipes/ASR/hparams/an4.yaml --data_folder data/an4
extends: branchformer_large.yaml

output_folder: !ref results/an4/<seed>

# The folder with wav/ and etc/. AN4 is downloaded into it unless it is there.
data_folder: results/an4/data
data_url: https://github.com/cmusphinx/an4/archive/b567d132f43304e70a2b2eca6077f22255311812.zip
data_preparation: prepare_an4
train_csv: !ref <output_folder>/train.csv
valid_csv: !ref <output_folder>/valid.csv
test_csv: !ref <output_folder>/test.csv
cache_audio: True
num_workers: 0

output_neurons: 56 # Letters and their commonest pairs, which rare words share with frequent ones.

number_of_epochs: 50
lr: 0.008
weight_decay: 0.15
muon: True
ctc_weight: 0.5
grad_accumulation_factor: 1
batch_size: 8
eval_batch_size: 16
dynamic_batching: False
avg_checkpoints: 8

valid_search_interval: !ref <number_of_epochs>
valid_beam_size: !ref <test_beam_size>
test_beam_size: 8
ctc_weight_decode: 0.5

n_mels: 40
d_model: 96
nhead: 4
num_encoder_layers: 3
num_decoder_layers: 1
d_ffn: 256
csgu_linear_units: 384
kernel_size: 7

compute_features:
    win_length: 25
normalize:
    norm_type: sentence
CNN:
    out_channels: [16, 16]
    dropout: 0.0
Transformer:
    input_size: !ref <n_mels> // 4 * 16

speed_perturb:
    speeds: [80, 90, 100, 110, 120]
time_drop:
    drop_length_low: 2
    drop_length_high: 14
    drop_count_high: 8
freq_drop:
    drop_length_low: 2
    drop_length_high: 8

optimizer:
    fused: True
