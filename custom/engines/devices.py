"""Choose the device, and work around what is slow on it."""

import ctypes
import platform
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from custom import processes
from custom.errors import InputError


def choose_device(name: str | torch.device | None) -> torch.device:
    """Under torchrun, each process takes a GPU of its own."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name is None else name)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"--device {name} is not a device. Use cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name} is not available on this machine. Use --device cpu.")
    if processes.count() > 1:
        if device.index is not None or processes.own_gpu() >= torch.cuda.device_count():
            raise InputError("Each process needs a GPU of its own. Leave out --device, or lower --nproc_per_node.")
        torch.cuda.set_device(device := torch.device("cuda", processes.own_gpu()))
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


class FasterCpuGradients(TorchFunctionMode):
    """A depthwise convolution's take up to 20 times as long in bfloat16, and a mean's are not channels-last."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and args[1].requires_grad and args[1].shape[1] == 1 < args[0].shape[1]:
            with torch.autocast("cpu", enabled=False):
                return function(args[0].float(), *args[1:], **kwargs or {}).bfloat16()
        if function is torch.Tensor.mean and args[0].requires_grad:
            total = args[0].sum(*args[1:], **kwargs or {})
            return total * (total.numel() / args[0].numel())
        return function(*args, **kwargs or {})
