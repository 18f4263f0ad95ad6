__seed: !apply:torch.manual_seed [0]
output_folder: !PLACEHOLDER
sample_rate: 8000
number_of_epochs: 1
valid_search_interval: 1
exit_status: 0
batch_size: 2

# Stock's encoder needs 8 frames, or 1,120 samples.
train_samples: [2000, 3100, 2500, 4000, 1800, 2900, 3500, 2200]
valid_samples: [500, 900, 1300, 1750, 2400, 3000, 3650, 4400]
train_loader: {batch_size: 2, shuffle: True}
valid_loader: {batch_size: !ref <batch_size>}

augment: !new:speechbrain.augment.augmenter.Augmenter
    concat_original: True
    augmentations:
        - !new:speechbrain.augment.time_domain.DropChunk
            drop_length_low: 10
            drop_length_high: 20

compute_features: !new:speechbrain.lobes.features.Fbank
    sample_rate: !ref <sample_rate>
    n_fft: 200
    n_mels: 8
normalize: !new:speechbrain.processing.features.InputNormalization {norm_type: sentence}
CNN: !new:speechbrain.lobes.models.convolution.ConvolutionFrontEnd
    input_shape: [2, 20, 8]
    num_blocks: 1
    num_layers_per_block: 1
    out_channels: [2]
    strides: [2]
encoder: !new:torch.nn.Sequential
    - !new:speechbrain.nnet.CNN.Conv1d {out_channels: 8, kernel_size: 15, in_channels: 8}
    - !new:speechbrain.nnet.normalization.GroupNorm {input_size: 8, num_groups: 2}
output: !new:speechbrain.nnet.linear.Linear {n_neurons: 4, input_size: 8}

modules:
    normalize: !ref <normalize>
    CNN: !ref <CNN>
    encoder: !ref <encoder>
    output: !ref <output>
model: !new:torch.nn.ModuleList [[!ref <CNN>, !ref <encoder>, !ref <output>]]
ctc_cost: !name:speechbrain.nnet.losses.ctc_loss {blank_index: 0}
Adam: !name:torch.optim.Adam {lr: 0.001}

epoch_counter: !new:speechbrain.utils.epoch_loop.EpochCounter {limit: !ref <number_of_epochs>}
checkpointer: !new:speechbrain.utils.checkpoints.Checkpointer
    checkpoints_dir: !ref <output_folder>/save
    recoverables: {model: !ref <model>, counter: !ref <epoch_counter>}
