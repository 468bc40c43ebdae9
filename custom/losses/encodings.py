"""What a transfer loss is given."""

from typing import NamedTuple

from torch import Tensor


class Encodings(NamedTuple):
    """One encoder's features of N target slices, [N, D], and of M source images, [M, D]."""

    target: Tensor
    source: Tensor
