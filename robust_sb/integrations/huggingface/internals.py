"""All that we rely on inside transformers. tests/integrations/test_internals.py pins each part."""

import copy
from typing import Any

from torch import Tensor

from robust_sb.swap.proxy import Proxy

# The method that masks spans in training: (hidden_states, mask_time_indices, attention_mask).
MASK_SPANS = "_mask_hidden_states"


def output_lengths(model: Any, num_samples: Tensor) -> Tensor:
    """The model's own count of its output frames. It holds from one full window up."""
    return model._get_feat_extract_output_lengths(num_samples)


def is_checkpointed(module: Any) -> bool:
    """Whether ``module`` is in training and computes its activations again for the gradients."""
    return module.training and getattr(module, "gradient_checkpointing", False)


def introduce_class(model: Any, base: Any) -> None:
    """Let transformers know the class that ``model`` has just been given.

    The constructor of ``base``, which is ``PreTrainedModel``, notes under the name of the class
    which outputs it can record. A class that it has never seen returns no hidden states.
    """
    base.__init__(object.__new__(type(model)), copy.deepcopy(model.config))


class ModelProxy(Proxy):
    """A ``Proxy`` under which transformers finds those notes."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)
