"""Run encoders on the device: in chunks, so that memory is bounded, and in mixed precision where it is native."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from custom.engines import float16
from custom.engines.chunks import Chunks
from custom.engines.devices import FasterCpuGradients, choose_device, half_precision, reuse_freed_memory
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
        moved_to: the features with other parameters, in full precision: 16 bits would round a small move away.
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
        fine_gradients: they need more digits than bfloat16 has, as a hypergradient through batch statistics does.
    """

    def __init__(
        self,
        device: str | torch.device | None,
        mixed_precision: bool = True,
        chunk_size: int | None = None,
        fine_gradients: bool = False,
    ) -> None:
        self.device = device = choose_device(device)
        if device.type == "cpu":
            reuse_freed_memory()
        torch.backends.cudnn.deterministic = True  # so that a resumed run repeats an unbroken one
        self.half = half_precision(device, fine_gradients) if mixed_precision else None
        if chunk_size is None and device.type == "cuda":
            gigabytes = torch.cuda.get_device_properties(device).total_memory / 1e9
            chunk_size = int(gigabytes * CUDA_SLICES_PER_GB * (2 if self.half else 1))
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

        def derivative(direction: Parameters) -> Tensor:
            return chunks.map(partial(along, direction))

        scaled = partial(float16.with_scaled_direction, derivative) if self.half == torch.float16 else derivative
        return Pass(_bounded(chunks, forward), point, scaled, moved_to)

    @torch.no_grad()
    def measure_statistics(self, encoder: SliceEncoder, sample: Callable[[], Tensor]) -> None:
        """Set batch norm's statistics for evaluation, unless they are frozen."""
        if encoder.batch_norm == "batch":
            with encoder.measuring_statistics():
                self.encode(encoder, sample().to(self.device))

    def _shared(self, encoder: nn.Module, slices: Tensor) -> Chunks:
        return Chunks(slices, self.chunk_size, shared=True, divisible=getattr(encoder, "batch_norm", "") == "frozen")

    def _forward(self, encoder: nn.Module, point: Parameters, chunk: Tensor, precise: bool = False) -> Tensor:
        full, half = next(encoder.parameters()).dtype, None if precise else self.half
        trains = half is not None and torch.is_grad_enabled()
        exceptions = FasterCpuGradients() if trains and self.device.type == "cpu" else nullcontext()

        def forward(point: Parameters) -> Tensor:
            with torch.autocast(self.device.type, half, enabled=half is not None), exceptions:
                grey = chunk.to(full) / 255
                return (functional_call(encoder, point, grey) if point else encoder(grey)).to(full)

        if trains and half == torch.float16 and (parameters := point or trainable(encoder)):
            return float16.with_scaled_gradients(forward, parameters)
        return forward(point)


def _bounded(chunks: Chunks, forward: Callable[[Tensor], Tensor]) -> Tensor:
    """Beyond one chunk, the backward pass recomputes activations instead of keeping them."""
    recomputes = torch.is_grad_enabled() and len(chunks.mine) > 1
    return chunks.map(partial(checkpoint, forward, use_reentrant=False) if recomputes else forward)
