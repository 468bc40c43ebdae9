"""Run encoders on the device: in chunks, so that memory is bounded, and in mixed precision where it is native."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from custom.engines.chunks import Chunks
from custom.engines.devices import FasterCpuGradients, choose_device, has_bfloat16, reuse_freed_memory
from custom.engines.tangent import tangent
from custom.networks import SliceEncoder

Parameters = dict[str, Tensor]
CPU_CHUNK = 32
CUDA_SLICES_PER_GB = 2  # in float32


def trainable(module: nn.Module) -> Parameters:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


class Pass(NamedTuple):
    """An encoder's `features` [N, D], which outlive a step of its optimiser.

    Attributes:
        point: the parameters as they were.
        tangent: the features' derivative along a direction from there. Backward passes must retain the graph.
        moved_to: the features with other parameters, in full precision: bfloat16 would round a small move away.
    """

    features: Tensor
    point: Parameters
    tangent: Callable[[Parameters], Tensor]
    moved_to: Callable[[Parameters], Tensor]


class Compute:
    """From uint8 slices [N, 1, H, W] to full-precision features [N, D].

    Args:
        device: None is CUDA where present.
        chunk_size: the most slices in a pass whose activations are kept; None suits the paper's networks to the device.
    """

    def __init__(
        self, device: str | torch.device | None, mixed_precision: bool = True, chunk_size: int | None = None
    ) -> None:
        self.device = device = choose_device(device)
        if device.type == "cpu":
            reuse_freed_memory()
        torch.backends.cudnn.deterministic = True  # so that a resumed run repeats an unbroken one
        self.bfloat16 = mixed_precision and has_bfloat16(device)
        if chunk_size is None and device.type == "cuda":
            gigabytes = torch.cuda.get_device_properties(device).total_memory / 1e9
            chunk_size = int(gigabytes * CUDA_SLICES_PER_GB * (1 + self.bfloat16))
        self.chunk_size = chunk_size or CPU_CHUNK

    def encode(self, encoder: nn.Module, slices: Tensor) -> Tensor:
        """In this process alone."""
        return _bounded(Chunks(slices, self.chunk_size), partial(self._forward, encoder, {}))

    def encode_together(self, encoder: nn.Module, slices: Tensor) -> Tensor:
        """Every process calls it, with the same slices."""
        return _bounded(self._shared(encoder, slices), partial(self._forward, encoder, {}))

    def record(self, encoder: nn.Module, slices: Tensor) -> Pass:
        """`encode_together`, for features that the hypergradient passes through."""
        chunks, kept = self._shared(encoder, slices), []
        point = {name: value.clone() for name, value in trainable(encoder).items()}  # optimisers step in place

        def forward(chunk: Tensor) -> Tensor:
            features = self._forward(encoder, point, chunk)
            if len(chunks.mine) == 1:
                kept.append(features)
            return features

        def along(direction: Parameters, chunk: Tensor) -> Tensor:
            features = kept[0] if kept else forward(chunk)
            return tangent(features, [point[name] for name in direction], [*direction.values()])

        @torch.no_grad()
        def moved_to(other: Parameters) -> Tensor:
            return chunks.map(partial(self._forward, encoder, other, precise=True))

        return Pass(_bounded(chunks, forward), point, lambda way: chunks.map(partial(along, way)), moved_to)

    @torch.no_grad()
    def measure_statistics(self, encoder: SliceEncoder, sample: Callable[[], Tensor]) -> None:
        """Set batch norm's statistics for evaluation, unless they are frozen."""
        if encoder.batch_norm == "batch":
            with encoder.measuring_statistics():
                self.encode(encoder, sample().to(self.device))

    def _shared(self, encoder: nn.Module, slices: Tensor) -> Chunks:
        return Chunks(slices, self.chunk_size, shared=True, divisible=getattr(encoder, "batch_norm", "") == "frozen")

    def _forward(self, encoder: nn.Module, point: Parameters, chunk: Tensor, precise: bool = False) -> Tensor:
        full, rounds = next(encoder.parameters()).dtype, self.bfloat16 and not precise
        trains_on_cpu = rounds and self.device.type == "cpu" and torch.is_grad_enabled()
        exceptions = FasterCpuGradients() if trains_on_cpu else nullcontext()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=rounds), exceptions:
            grey = chunk.to(full) / 255
            return (functional_call(encoder, point, grey) if point else encoder(grey)).to(full)


def _bounded(chunks: Chunks, forward: Callable[[Tensor], Tensor]) -> Tensor:
    """Beyond one chunk, the backward pass recomputes activations instead of keeping them."""
    recomputes = torch.is_grad_enabled() and len(chunks.mine) > 1
    return chunks.map(partial(checkpoint, forward, use_reentrant=False) if recomputes else forward)
