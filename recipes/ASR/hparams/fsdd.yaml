# The demo's CTC Branchformer on the Free Spoken Digit Dataset, which trains in minutes on a CPU.
#     python recipes/ASR/train.py recipes/ASR/hparams/fsdd.yaml --data_folder data/fsdd
extends: demo.yaml

output_folder: !ref results/fsdd/<seed>

# The recordings are downloaded to data_folder unless they are there.
data_folder: results/fsdd/data
data_url: https://github.com/Jakobovski/free-spoken-digit-dataset/archive/refs/tags/v1.0.10.zip
data_preparation: prepare_fsdd
train_csv: !ref <output_folder>/train.csv
valid_csv: !ref <output_folder>/valid.csv
test_csv: !ref <output_folder>/test.csv

output_neurons: 64 # BPE then makes each digit one unit, which even the briefest clip can hold.
num_encoder_layers: 3
max_silence: 1600 # The clips are cut tight, and the model would learn where each word ends.
batch_size: 32
dynamic_batch_sampler:
    bucket_boundaries: [0.3, 0.4, 0.5, 0.65, 0.9]
speed_perturb:
    speeds: [90, 100, 110]
