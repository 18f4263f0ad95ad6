"""Imports every module that registers a robust class, so that ``convert`` knows them all."""

from robust_sb.upstream import explain

try:
    import robust_sb.decoders
    import robust_sb.inference.ASR
    import robust_sb.inference.speaker
    import robust_sb.lobes.features
    import robust_sb.lobes.models.ContextNet
    import robust_sb.lobes.models.convolution
    import robust_sb.lobes.models.CRDNN
    import robust_sb.lobes.models.dual_path
    import robust_sb.lobes.models.ECAPA_TDNN
    import robust_sb.lobes.models.FastSpeech2
    import robust_sb.lobes.models.HifiGAN
    import robust_sb.lobes.models.transformer.Branchformer
    import robust_sb.lobes.models.transformer.Conformer
    import robust_sb.lobes.models.transformer.Transformer
    import robust_sb.lobes.models.transformer.TransformerASR
    import robust_sb.lobes.models.Xvector
    import robust_sb.nnet.attention
    import robust_sb.nnet.complex_networks.c_CNN
    import robust_sb.nnet.quaternion_networks.q_CNN
    import robust_sb.nnet.RNN
    import robust_sb.processing.features  # noqa: F401
except (ImportError, AttributeError) as error:
    raise ImportError(explain(f"Something that we build on is missing ({error})")) from error
