"""The processes that torchrun starts. Without it there is one, and nothing here waits or copies."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, distributed

from custom.errors import InputError

PATIENCE = timedelta(hours=24)  # some wait while one screens a source; torchrun itself ends all when one fails


def join(required: bool = False) -> None:
    """Only the leader speaks from here on."""
    if not distributed.is_torchelastic_launched():
        if required:
            raise InputError("multi_gpu_train.json is for torchrun. Start the run with it, or leave that file out.")
    elif not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=PATIENCE)
        if not leads():
            logging.disable(logging.WARNING)


def wait_for_all() -> None:
    from_each(None)


def leave() -> None:
    """Wait for the others, then go on alone."""
    if distributed.is_initialized():
        wait_for_all()
        distributed.destroy_process_group()


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def leads() -> bool:
    """The leader alone writes results."""
    return rank() == 0


def own_gpu() -> int:
    return int(os.environ["LOCAL_RANK"]) if count() > 1 else 0


def from_each[Item](value: Item) -> list[Item]:
    """Every process's value, by rank."""
    values: list[Any] = [value] * count()
    if count() > 1:
        distributed.all_gather_object(values, value)
    return values


def from_leader[Item](value: Item) -> Item:
    return from_each(value if leads() else None)[0]  # type: ignore[return-value]


def shared_out[Item, Result](
    work: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]
) -> Iterator[Result]:
    """Each process does the `work` for its share of the items, and gets every result in the items' order."""
    mine: Iterator[Any] = chain(work(items[rank() :: count()]), repeat(None))
    for first in range(0, len(items), count()):
        yield from from_each(next(mine))[: len(items) - first]


@torch.no_grad()
def add_up(tensors: Sequence[Tensor], scale: float = 1) -> None:
    """In place, over the processes. The tensors share a device and a type."""
    if count() > 1 and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors]).mul_(scale)
        distributed.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))


def average(tensors: Sequence[Tensor]) -> None:
    add_up(tensors, 1 / count())
