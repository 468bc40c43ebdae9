"""Run encoders on the device: in chunks, so that memory is bounded, and in mixed precision where it is native."""

import ctypes
import platform
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, jvp
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from custom.errors import InputError
from custom.networks import SliceEncoder

Parameters = dict[str, Tensor]
CPU_CHUNK = 32
CUDA_SLICES_PER_GB = 4

warnings.filterwarnings("ignore", message=".*torch.jit.script.*deprecated")  # raised inside torch.func.jvp


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"--device {name} is not a device. Use cpu, cuda or cuda:N.") from error
    if device.type != "cpu" and not (device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()):
        raise InputError(f"--device {name} is not available on this machine. Use --device cpu.")
    return device


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


def reuse_freed_memory() -> None:
    """glibc returns each large activation to the kernel, and faulting it back in costs as much as a layer."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)


class _DepthwiseInFloat32(TorchFunctionMode):
    """On a CPU, the weight gradient of a depthwise convolution takes up to 20 times as long in bfloat16."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and args[1].requires_grad and args[1].shape[1] == 1 < args[0].shape[1]:
            with torch.autocast("cpu", enabled=False):
                return function(args[0].float(), *args[1:], **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})


class Compute:
    """From uint8 slices [N, 1, H, W] to full-precision features [N, D].

    Args:
        device: None is CUDA where present.
        chunk_size: the most slices whose activations exist at once; None suits the paper's networks to the device.
    """

    def __init__(
        self, device: str | torch.device | None, mixed_precision: bool = True, chunk_size: int | None = None
    ) -> None:
        self.device = device = choose_device(device)
        if device.type == "cpu":
            reuse_freed_memory()
        self.bfloat16 = mixed_precision and has_bfloat16(device)
        if chunk_size is None and device.type == "cuda":
            chunk_size = int(torch.cuda.get_device_properties(device).total_memory / 1e9 * CUDA_SLICES_PER_GB)
        self.chunk_size = chunk_size or CPU_CHUNK

    def encode(self, encoder: nn.Module, slices: Tensor) -> Tensor:
        """Differentiable. Beyond one chunk, the backward pass recomputes activations instead of keeping them."""
        full = next(encoder.parameters()).dtype

        trains_on_cpu = self.bfloat16 and self.device.type == "cpu" and torch.is_grad_enabled()
        exceptions = _DepthwiseInFloat32 if trains_on_cpu else nullcontext

        def forward(chunk: Tensor) -> Tensor:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16), exceptions():
                return encoder(chunk.to(full) / 255).to(full)

        if torch.is_grad_enabled() and len(slices) > self.chunk_size:
            return self._by_chunk(partial(checkpoint, forward, use_reentrant=False), slices)
        return self._by_chunk(forward, slices)

    @torch.no_grad()
    def measure_statistics(self, encoder: SliceEncoder, slices: Tensor) -> None:
        """Set batch norm's statistics for evaluation, unless they are frozen."""
        if encoder.batch_norm == "batch":
            with encoder.measuring_statistics():
                self.encode(encoder, slices.to(self.device))

    @torch.no_grad()
    def encode_at(self, encoder: nn.Module, point: Parameters, slices: Tensor) -> Tensor:
        """With other parameters. Always in full precision: bfloat16 would round a small perturbation away."""
        full = next(encoder.parameters()).dtype
        return self._by_chunk(lambda chunk: functional_call(encoder, point, chunk.to(full) / 255), slices)

    @torch.no_grad()
    def tangent(self, encoder: nn.Module, point: Parameters, direction: Parameters, slices: Tensor) -> Tensor:
        """The derivative of the features along `direction`, at the parameters `point`."""
        full = next(encoder.parameters()).dtype
        # Forward mode fails under autocast, so everything is cast by hand.
        working = torch.bfloat16 if self.bfloat16 else full
        fixed = {name: value for name, value in encoder.state_dict().items() if name not in point}
        fixed, point, direction = (
            {name: value.to(working) for name, value in values.items()} for values in (fixed, point, direction)
        )

        def along(chunk: Tensor) -> Tensor:
            inputs = (chunk.to(full) / 255).to(working)
            return jvp(lambda moving: functional_call(encoder, (moving, fixed), inputs), (point,), (direction,))[1]

        return self._by_chunk(along, slices).to(full)

    def _by_chunk(self, function: Callable[[Tensor], Tensor], slices: Tensor) -> Tensor:
        """Slices are dealt out in turn, so that each chunk's batch statistics come from many scans."""
        count = -(-len(slices) // self.chunk_size)
        dealt = torch.cat([torch.arange(first, len(slices), count) for first in range(count)])
        return torch.cat([function(slices[first::count]) for first in range(count)])[dealt.argsort()]
