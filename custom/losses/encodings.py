"""What a transfer loss is given."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Encodings(NamedTuple):
    """One encoder's features of N target slices, [N, D], and of M source images, [M, D].

    Attributes:
        classify: its model's head on single slices: features [K, D] to the log probabilities of the source's classes.
    """

    target: Tensor
    source: Tensor
    classify: Callable[[Tensor], Tensor] | None = None
