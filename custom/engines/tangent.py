"""Forward-mode differentiation through the graph that autograd has already recorded.

`torch.func.jvp` would run the network again. The graph holds every activation, so only the change has to travel.
The layers that take the time have rules of their own, and any other is differentiated by autograd.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Node = Any  # of autograd's graph; each kind has its own `_saved_` attributes
ACTIVATIONS = ("Relu", "Silu", "Gelu", "Sigmoid", "Hardsigmoid", "Hardswish", "Hardtanh")


@torch.no_grad()
def tangent(output: Tensor, inputs: Sequence[Tensor], directions: Sequence[Tensor]) -> Tensor:
    """The derivative of `output` as its `inputs` move along `directions`. The graph must have been retained."""
    moves = {get_gradient_edge(one).node: [direction] for one, direction in zip(inputs, directions, strict=True)}
    last = get_gradient_edge(output).node
    parents, waiting = dict[Node, list[Node]](), [last]
    while waiting:
        if (node := waiting.pop()) not in parents:
            parents[node] = [] if node in moves else [parent for parent, _ in node.next_functions if parent]
            waiting += parents[node]

    readers = Counter(parent for some in parents.values() for parent in some)
    for node in filter(parents.get, TopologicalSorter(parents).static_order()):
        incoming = [moves[parent][number] if parent in moves else None for parent, number in node.next_functions]
        readers.subtract(parents[node])
        for parent in parents[node]:
            if not readers[parent]:
                moves.pop(parent, None)
        if any(move is not None for move in incoming):
            moves[node] = _pushed(node, incoming)
    return moves[last][output.output_nr]


def _pushed(node: Node, incoming: list[Tensor | None]) -> list[Tensor]:
    """The change of a node's outputs, from that of its inputs. None is no change."""
    rule = RULES.get(node.name())
    found = rule and rule(node, *incoming)
    outgoing = _transposed(node, incoming) if found is None else [found]
    return [move.to(like.dtype).expand(like.shape) for move, like in zip(outgoing, node._input_metadata, strict=True)]


def _transposed(node: Node, incoming: list[Tensor | None]) -> Sequence[Tensor]:
    """A node's backward pass is linear, and the derivative of that is its transpose."""
    probes = [probe.requires_grad_() for probe in _zeros_like_outputs(node)]
    with torch.enable_grad():
        slopes = node(*probes)
    paired = zip([slopes] if isinstance(slopes, Tensor) else slopes, incoming, strict=True)
    slopes, moves = zip(*((slope, move.expand_as(slope)) for slope, move in paired if move is not None), strict=True)
    return torch.autograd.grad(slopes, probes, moves, materialize_grads=True)


def _zeros_like_outputs(node: Node) -> list[Tensor]:
    return [torch.zeros([], dtype=like.dtype, device=like.device).expand(like.shape) for like in node._input_metadata]


# A rule that returns None leaves the case to `_transposed`.


def _convolution(node: Node, x: Tensor | None, weight: Tensor | None, bias: Tensor | None = None) -> Tensor | None:
    if weight is None:
        return None
    shape = [node._saved_stride, node._saved_padding, node._saved_dilation, node._saved_transposed]
    shape += node._saved_output_padding, node._saved_groups
    by_weight = torch.convolution(node._saved_input, weight, bias, *shape)
    return by_weight if x is None else by_weight.add_(torch.convolution(x, node._saved_weight, None, *shape))


def _batch_norm(node: Node, x: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if weight is None or bias is None:
        return None
    eps = node._saved_epsilon if node.name().startswith("Cudnn") else node._saved_eps
    if node._saved_training:
        mean, variance = node._saved_result1, node._saved_result2**-2 - eps
    else:
        mean, variance = node._saved_running_mean, node._saved_running_var
    by_weight = torch.batch_norm(node._saved_input, weight, bias, mean, variance, False, 0, eps, False)
    return by_weight if x is None else by_weight.add_(node(x)[0])  # in x, the Jacobian is symmetric


def _product(node: Node, left: Tensor | None, right: Tensor | None = None) -> Tensor | None:
    if left is None or right is None:
        return None
    return (left * node._saved_other).addcmul_(node._saved_self, right)


def _sum(node: Node, left: Tensor | None, right: Tensor | None) -> Tensor | None:
    if node._saved_alpha != 1:
        return None
    return left if right is None else right if left is None else left + right


def _concatenation(node: Node, *parts: Tensor | None) -> Tensor:
    blanks = node(*_zeros_like_outputs(node))
    blanks = [blanks] if isinstance(blanks, Tensor) else blanks
    like = next(part for part in parts if part is not None)
    layout = torch.channels_last if like.ndim == 4 and like.stride(1) == 1 else torch.contiguous_format
    filled = [
        blank.contiguous(memory_format=layout) if part is None else part
        for part, blank in zip(parts, blanks, strict=True)
    ]
    return torch.cat(filled, _signed(node._saved_dim))


def _signed(dimension: int) -> int:
    """Nodes give a negative dimension as an unsigned number."""
    return dimension - 2**64 * (dimension >= 2**63)


RULES: dict[str, Callable[..., Tensor | None]] = {
    "ConvolutionBackward0": _convolution,
    **dict.fromkeys(("NativeBatchNormBackward0", "CudnnBatchNormBackward0"), _batch_norm),
    "MulBackward0": _product,
    "AddBackward0": _sum,
    "CatBackward0": _concatenation,
    "MeanBackward1": lambda node, x: x.mean([*map(_signed, node._saved_dim)], node._saved_keepdim),
    "SumBackward1": lambda node, x: x.sum([*map(_signed, node._saved_dim)], node._saved_keepdim),
    **dict.fromkeys(("ToCopyBackward0", "CloneBackward0"), lambda node, x: x),
    **{f"{name}Backward0": lambda node, x: node(x) for name in ACTIVATIONS},  # their Jacobians are diagonal
}
