"""Recurrent layers, whose backward direction and final state start at each row's own end."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from robust_sb.core.lengths import is_eager, upload
from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.operation import Operation, only_time, require, rule

_SHUT = 1e4  # Added to a gate's input, this opens or shuts it completely.
# Set where stock would pack the rows. A CPU's fused LSTM keeps three times as much for its backward
# pass as that does, so each direction is then computed again. That is still the faster way.
SAVES_MEMORY = ContextVar("recomputes an LSTM", default=False)


@rule("lstm gru rnn_tanh rnn_relu")
def _recur(op: Operation, input: Tensor, hx: Any, weights: Sequence[Tensor], *how: Any) -> Any:
    *settings, batch_first = how
    layout, dim = op.layout_of(input), int(batch_first)
    require(len(settings) == 5 and not layout.on([2]))
    states = layout.moved({1 - dim: 1}.get)
    if not layout.on([dim]) or not (axis := only_time(layout, input, dim)).is_padded:
        y, *last = op.run_filled()
        return op.result(y, layout, True), *op.result(last, states, True)

    x = layout.fill(input).transpose(0, 1) if batch_first else layout.fill(input)
    counts = torch.tensor(axis.counts, device="cpu").clamp(min=1)
    counts = layout.by_row(counts, input).flatten().expand(x.size(1))
    run = _on_padded_rows if x.is_cpu else _on_packed_rows
    y, *last = run(op.function, x, counts, hx, weights, settings)
    y = y.transpose(0, 1) if batch_first else y
    return op.result(y, layout, True), *op.result(last, states, True)


def _on_packed_rows(
    function: Any, x: Tensor, counts: Tensor, hx: Any, weights: Any, settings: Any
) -> list[Tensor]:
    """cuDNN's fused kernel takes packed rows."""
    counts, order = counts.sort(descending=True)
    order, back = upload(torch.stack([order, order.argsort()]), x.device)
    packed = pack_padded_sequence(x.index_select(1, order), counts)
    hx = hx[:, order] if isinstance(hx, Tensor) else [state[:, order] for state in hx]
    data, *last = function(packed.data, packed.batch_sizes, hx, weights, *settings)
    y = pad_packed_sequence(packed._replace(data=data), total_length=len(x))[0]
    return [each.index_select(1, back) for each in (y, *last)]


def _on_padded_rows(
    function: Any, x: Tensor, counts: Tensor, hx: Any, weights: Any, settings: Any
) -> list[Tensor]:
    """A CPU fuses an LSTM for padded input only, and a packed backward pass is quadratic there.

    Each layer and direction runs by itself, and the backward one on rows that were turned round.
    An LSTM gets one more input feature, which marks the padding. There it shuts the input gate and
    opens the forget gate, so the cell state stays as the row left it.
    """
    has_biases, layers, dropout, training, is_bidirectional = settings
    steps, rows = torch.arange(len(x)).unsqueeze(1), torch.arange(x.size(1))
    is_padding, directions = steps >= counts, 1 + is_bidirectional
    backwards = (torch.where(is_padding, steps, counts - 1 - steps) * len(rows) + rows).flatten()
    is_lstm, each = not isinstance(hx, Tensor), len(weights) // (layers * directions)

    def turned(x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, backwards).view(x.shape)

    def run(x: Tensor, number: int) -> list[Tensor]:
        first, *rest = weights[number * each : (number + 1) * each]
        start = [state[number : number + 1] for state in hx] if is_lstm else hx[number : number + 1]
        if is_lstm:
            gates = first.new_tensor([-_SHUT, _SHUT, 0, 0]).repeat_interleave(len(first) // 4)
            first = torch.cat([first, gates.unsqueeze(1)], 1)
        x = turned(x) if number % directions else x
        y, _, *cell = function(x, start, [first, *rest], has_biases, 1, 0.0, training, False, False)
        return [turned(y) if number % directions else y, y[counts - 1, rows].unsqueeze(0), *cell]

    last, one_way = [], run
    if is_lstm and SAVES_MEMORY.get() and torch.is_grad_enabled() and is_eager():
        one_way = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    for layer in range(layers):
        x = F.dropout(x, dropout, training and layer > 0)
        x = torch.cat([x, is_padding.unsqueeze(2).to(x.dtype)], 2) if is_lstm else x
        results = [one_way(x, layer * directions + way) for way in range(directions)]
        x = torch.cat([y for y, *_ in results], 2) if is_bidirectional else results[0][0]
        last += [states for _, *states in results]
    return [x, *map(torch.cat, zip(*last, strict=True))]


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _step(op: Operation, input: Tensor, *_: Any) -> Any:
    require(not op.is_padded and not op.layout.on([1]))
    return op.result(op.run(), op.layout)


@rule("pack_padded_sequence")
def _pack(op: Operation, input: Tensor, *_: Any, **__: Any) -> Any:
    """``pack_padded_sequence``, by the caller's lengths. The result keeps the rows' identity."""
    data, batch_sizes = op.run()
    layout = op.layout_of(input)
    is_known = len(layout.rows) == int(batch_sizes[0])
    return op.result(data, Layout(layout.scope, layout.rows if is_known else ())), batch_sizes


@rule("pad_packed_sequence", takes_sizes=True)
def _unpack(op: Operation, data: Tensor, sizes: Tensor, batch_first: bool, *_: Any) -> Any:
    y, counts = op.run()
    layout, dim = op.layout, int(batch_first)
    rows = layout.rows if len(layout.rows) == len(counts) else tuple(range(len(counts)))
    batch = Axis(1 - dim, len(rows)) if len(rows) > 1 else None
    time = Axis.ragged(dim, y.size(dim), counts.tolist())
    return op.result(y, Layout(layout.scope, rows, batch, (time,))), counts
