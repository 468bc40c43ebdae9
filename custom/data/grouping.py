"""Grouping and ordering that the readers share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from natsort import natsort_keygen

natural_order = natsort_keygen()


def grouped[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
