"""Choose the slices that the network sees."""

from itertools import pairwise

import numpy as np

PROBES = 24
USUAL_LUNG_HEIGHT_MM = 200
USUAL_LUNG_SHARE_OF_STACK = 0.5
NUDGE = 0.0123  # settles ties, which rounding in one file format or another would otherwise decide


def spread(depths: np.ndarray, first: int, last: int, count: int) -> list[int]:
    """Up to `count` slices from `first` to `last`, evenly spaced by depth."""
    if last - first < count:
        return list(range(first, last + 1))
    wanted = np.linspace(depths[first], depths[last], count) + NUDGE if count > 1 else depths[[(first + last) // 2]]
    nearest = np.abs(depths[first : last + 1, None] - wanted).argmin(axis=0)
    return (first + np.unique(nearest)).tolist()


def lung_range(depths: np.ndarray, probes: list[int], holds_lung: list[bool], in_mm: bool) -> tuple[int, int]:
    """First and last slice that may hold lung, given which of the probed slices do."""
    aerated = np.flatnonzero(holds_lung)
    if not len(aerated):
        return 0, len(depths) - 1
    top = depths[probes[aerated[0] - 1] + 1] if aerated[0] else depths[0]
    bottom = depths[probes[aerated[-1] + 1] - 1] if aerated[-1] < len(probes) - 1 else depths[-1]
    # Consolidated lung holds no air: a range too short for a pair of lungs may be missing either end.
    usual = USUAL_LUNG_HEIGHT_MM if in_mm else USUAL_LUNG_SHARE_OF_STACK * depths[-1]
    margin = max(usual - (bottom - top), 0) + NUDGE
    inside = np.flatnonzero((depths >= top - margin) & (depths <= bottom + margin))
    return int(inside[0]), int(inside[-1])


def largest_gap(depths: np.ndarray, indices: list[int], first: int, last: int) -> tuple[int, float]:
    """The longest run from `first` to `last` that `indices` leave out, in slices and in depth."""
    seen = np.array([first - 1, *(index for index in indices if first <= index <= last), last + 1])
    thickness = np.gradient(depths) if len(depths) > 1 else np.zeros(1)
    runs = [thickness[start + 1 : stop] for start, stop in pairwise(seen)]
    return max(map(len, runs)), float(max(run.sum() for run in runs))
