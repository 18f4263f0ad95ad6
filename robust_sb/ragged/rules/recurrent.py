"""Recurrent layers, whose backward direction and final state start at each row's own end."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from robust_sb.ragged.layout import Axis, Layout
from robust_sb.ragged.operation import Operation, only_time, require, rule

_SHUT = 1e4  # Added to a gate's input, this opens or shuts it completely.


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
    is_fused = op.name == "lstm" and x.is_cpu and hx[0].shape == hx[1].shape
    run = _lstm_on_padded_rows if is_fused else _on_packed_rows
    y, *last = run(op.function, x, counts, hx, weights, settings)
    y = y.transpose(0, 1) if batch_first else y
    return op.result(y, layout, True), *op.result(last, states, True)


def _on_packed_rows(
    function: Any, x: Tensor, counts: Tensor, hx: Any, weights: Any, settings: Any
) -> list[Tensor]:
    packed = pack_padded_sequence(x, counts, enforce_sorted=False)
    order, back = packed.sorted_indices, packed.unsorted_indices
    hx = hx[:, order] if isinstance(hx, Tensor) else [state[:, order] for state in hx]
    data, *last = function(packed.data, packed.batch_sizes, hx, weights, *settings)
    y = pad_packed_sequence(packed._replace(data=data), total_length=len(x))[0]
    return [y, *(state[:, back] for state in last)]


def _lstm_on_padded_rows(
    function: Any, x: Tensor, counts: Tensor, hx: Any, weights: Any, settings: Any
) -> list[Tensor]:
    """A CPU has a fused LSTM for padded input only, which is several times faster than the other.

    One more input feature marks the padding, where it shuts the input gate and opens the forget
    gate. The cell state therefore stays as the row left it.
    """
    has_biases, layers, dropout, training, is_bidirectional = settings
    steps, rows = torch.arange(len(x)).unsqueeze(1), torch.arange(x.size(1))
    is_padding = steps >= counts
    backwards = torch.where(is_padding, steps, counts - 1 - steps)
    gates = x.new_tensor([-_SHUT, _SHUT, 0, 0]).repeat_interleave(hx[1].size(2)).unsqueeze(1)
    flag, directions = is_padding.unsqueeze(2).to(x.dtype), 1 + is_bidirectional
    each = len(weights) // (layers * directions)
    last_h, last_c = [], []
    for layer in range(layers):
        x = torch.cat([F.dropout(x, dropout, training and layer > 0), flag], 2)
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            first, *rest = weights[number * each : (number + 1) * each]
            own = [torch.cat([first, gates.to(first)], 1), *rest]
            start = [state[number : number + 1] for state in hx]
            is_backward = number % directions == 1
            steps_in = x[backwards, rows] if is_backward else x
            y, _, c = function(steps_in, start, own, has_biases, 1, 0.0, training, False, False)
            last_h.append(y[counts - 1, rows])
            last_c.append(c[0])
            outputs.append(y[backwards, rows] if is_backward else y)
        x = torch.cat(outputs, 2)
    return [x, torch.stack(last_h), torch.stack(last_c)]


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
