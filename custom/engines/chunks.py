"""Cut a batch of slices into chunks, and share them out among the processes."""

from collections.abc import Callable

from torch import Tensor

from custom import processes


class Chunks:
    """Slices are dealt out in turn, so that each chunk's batch statistics come from many scans.

    Args:
        size: the most slices in a chunk.
        shared: every process has the same slices, and works on its own chunks.
        divisible: no slice affects another's features, so chunks may be made smaller to give each process one.
    """

    def __init__(self, slices: Tensor, size: int, shared: bool = False, divisible: bool = False) -> None:
        self.slices = slices
        rank, self.workers = (processes.rank(), processes.count()) if shared else (0, 1)
        self.count = -(-len(slices) // size)
        if divisible:
            self.count = min(len(slices), self.count + -self.count % self.workers)
        # An idle process repeats a chunk for nothing, so that all have gradients to average.
        self.idle = rank >= self.count
        self.mine = [0] if self.idle else list(range(rank, self.count, self.workers))

    def map(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The function's rows for all the slices. Gradients through them are right once averaged over the processes."""
        parts = [function(self.slices[first :: self.count]) for first in self.mine]
        if self.count == self.workers == 1:
            return parts[0]
        rows = parts[0].new_zeros(len(self.slices), *parts[0].shape[1:])
        for first, part in zip(self.mine, parts, strict=True):
            rows[first :: self.count] = part * (not self.idle)
        if self.workers == 1:
            return rows
        processes.add_up([everyones := rows.detach().clone()])
        return everyones + self.workers * (rows - rows.detach())
