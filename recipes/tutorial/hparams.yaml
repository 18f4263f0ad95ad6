__seed: !apply:torch.manual_seed [1]
data_folder: recipes/ASR/demo_corpus
output_folder: results/tutorial
number_of_epochs: 15
sample_rate: 8000
units: 96

compute_features: !new:speechbrain.lobes.features.Fbank
    sample_rate: !ref <sample_rate>
    n_fft: 256
    n_mels: 32
normalize: !new:speechbrain.processing.features.InputNormalization
    norm_type: sentence
CNN: !new:speechbrain.lobes.models.convolution.ConvolutionFrontEnd
    input_shape: (8, 10, 32)
    num_blocks: 2
    num_layers_per_block: 1
    out_channels: (16, 16)
    strides: (2, 2)
    residuals: (False, False)
Transformer: !new:speechbrain.lobes.models.transformer.TransformerASR.TransformerASR
    input_size: 128
    tgt_vocab: !ref <units>
    d_model: 64
    nhead: 4
    num_encoder_layers: 2
    num_decoder_layers: 0
    encoder_module: branchformer
    attention_type: RelPosMHAXL
    csgu_linear_units: 256
    causal: False
ctc_lin: !new:speechbrain.nnet.linear.Linear
    input_size: 64
    n_neurons: !ref <units>

modules:
    normalize: !ref <normalize>
    CNN: !ref <CNN>
    Transformer: !ref <Transformer>
    ctc_lin: !ref <ctc_lin>
model: !new:torch.nn.ModuleList [[!ref <CNN>, !ref <Transformer>, !ref <ctc_lin>]]
optimizer: !name:torch.optim.Adam {lr: 0.002}

epoch_counter: !new:speechbrain.utils.epoch_loop.EpochCounter
    limit: !ref <number_of_epochs>
checkpointer: !new:speechbrain.utils.checkpoints.Checkpointer
    checkpoints_dir: !ref <output_folder>/save
    recoverables:
        model: !ref <model>
        counter: !ref <epoch_counter>
