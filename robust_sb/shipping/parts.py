"""What the YAML of an exported model may name. Folders that users keep depend on all of this."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import huggingface_hub
from torch import Tensor, nn

INPUT, LENGTHS, ROWS = "INPUT", "LENGTHS", "ROWS"


class Call(nn.Module):
    """A layer that calls a function, a module or its ``method`` as a recipe's own code did.

    Among the arguments, ``"INPUT"``, ``"LENGTHS"`` and ``"ROWS"`` stand for the input, its relative
    lengths and its batch size. ``output`` holds the indices that lead to the wanted result.

    Example
    -------
    >>> import torch
    >>> Call(torch.max, ["INPUT"], {"dim": 1}, output=[0])(torch.tensor([[1.0, 3.0]]))
    tensor([3.])
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        method: str = "__call__",
        output: Sequence[Any] = (),
    ) -> None:
        super().__init__()
        self.function, self.method, self.output = function, method, output
        self.args, self.kwargs = args, kwargs or {}

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        values = {INPUT: x, LENGTHS: lengths, ROWS: len(x)}

        def filled(value: object) -> Any:
            return values.get(value, value) if isinstance(value, str) else value

        kwargs = {name: filled(value) for name, value in self.kwargs.items()}
        y = getattr(self.function, self.method)(*map(filled, self.args), **kwargs)
        for index in self.output:
            y = y[index]
        return y


class Labels:
    """A tokenizer for a recogniser's labels: characters, or phones with a space as separator."""

    def __init__(self, labels: Sequence[Any], separator: str) -> None:
        self.labels, self.separator = labels, separator

    def decode_ids(self, ids: Sequence[int]) -> str:
        return self.separator.join(str(self.labels[index]) for index in ids)


def beside(name: str) -> str:
    """The path of a file in the folder that ``from_hparams`` is loading.

    A YAML is not told where it lies, so this reads the ``source`` of that call from the stack.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_code.co_name.endswith("from_hparams"):
        frame = frame.f_back
    if frame is None:
        raise RuntimeError("This YAML names files in its folder. Load it with from_hparams.")
    source = str(frame.f_locals["source"])
    folder = source if os.path.isdir(source) else huggingface_hub.snapshot_download(source)
    return os.path.abspath(os.path.join(folder, name))
