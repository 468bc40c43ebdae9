"""Find cases that show the same pictures, though resized, recompressed or windowed anew."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

SIDE = 32
BLOCK = 256
ROUNDS = 16
# Correlations of signatures. Slices of different people seldom pass 0.7, but generated ones all do: so a match
# must also be much closer than the slice's `RIVAL`th nearest among other patients.
ALIKE, IDENTICAL = 0.8, 0.995
RIVAL, CLOSER_BY = 6, 3.0
MATCHED_SHARE = 0.25


def signatures(pixels: np.ndarray) -> np.ndarray:
    """uint8 slices [S, H, W] to their local detail at even contrast: int8 [S, SIDE²], zero for a blank slice."""
    small = np.array([Image.fromarray(one).resize((SIDE, SIDE), Image.Resampling.BILINEAR) for one in pixels])
    detail = small - ndimage.uniform_filter(small.astype(np.float32), (0, 3, 3))
    detail /= np.sqrt(ndimage.uniform_filter(detail**2, (0, 3, 3)).clip(0)) + 2
    return (40 * detail).round().astype(np.int8).reshape(len(pixels), -1)


def duplicate_pairs(cases: Sequence[np.ndarray], patients: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs of cases, given by their `signatures`, of different patients, that share a quarter of their slices."""
    case_of = np.repeat(np.arange(len(cases)), [len(case) for case in cases])
    nearest, similarity, rival = _neighbours(np.concatenate(cases), np.array(patients)[case_of])
    matched = (similarity > IDENTICAL) | ((similarity > ALIKE) & (CLOSER_BY * (1 - similarity) < 1 - rival))
    counts = Counter(zip(case_of[matched].tolist(), case_of[nearest[matched]].tolist(), strict=True))
    pairs = [pair for pair, count in counts.items() if count >= MATCHED_SHARE * min(len(cases[one]) for one in pair)]
    return sorted({(min(pair), max(pair)) for pair in pairs})


def _neighbours(slices: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each slice's nearest of another owner, its correlation with it, and that with its rival.

    Sorting by random projections brings like slices into one block, so the work is linear in their number.
    """
    generator, mean = np.random.default_rng(0), slices.mean(axis=0, dtype=np.float32)
    nearest, (similarity, rival) = np.zeros(len(slices), int), np.zeros((2, len(slices)), np.float32)
    blocks = -(-len(slices) // BLOCK)
    count = len(np.unique(owners))
    rival_rank = min(max(count // 10, 2), RIVAL, max(count // 2, 1))  # few patients have few slices at any one level
    planes = generator.standard_normal((slices.shape[1], ROUNDS * 16), np.float32)
    sides = np.concatenate([(part - mean) @ planes > 0 for part in np.array_split(slices, blocks)])
    for bits in np.split(sides, ROUNDS, axis=1)[: ROUNDS if blocks > 1 else 1]:
        for rows in np.array_split(np.lexsort(bits.T), blocks):
            unit = slices[rows].astype(np.float32)
            unit /= np.linalg.norm(unit, axis=1, keepdims=True).clip(1)
            alike = np.where(owners[rows, None] != owners[rows], unit @ unit.T, -1)
            ranked = np.sort(alike, axis=1)
            closer = ranked[:, -1] > similarity[rows]
            nearest[rows[closer]], similarity[rows[closer]] = rows[alike.argmax(axis=1)[closer]], ranked[closer, -1]
            rival[rows] = np.maximum(rival[rows], ranked[:, -rival_rank])
    return nearest, similarity, rival
