"""Recognise the slices that a model has learned from, by digests of their pixels."""

import base64
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from custom.data.anatomy import Outline

STORED = np.dtype("<i8")


def marks_of(outlines: Iterable[Outline]) -> list[int]:
    """They do not depend on window or size. Slices with no body are left out, since many scans share them."""
    digests = (hashlib.sha1(outline.density.tobytes()).digest() for outline in outlines if outline.body.any())
    return [int.from_bytes(digest[: STORED.itemsize], signed=True) for digest in digests]


def remembered(earlier: str, marks: Iterable[np.ndarray]) -> str:
    """Text for a model's card. Sorting hides which slices belong together."""
    return base64.b64encode(np.unique(np.concatenate([_stored(earlier), *marks])).astype(STORED).tobytes()).decode()


def recognised(seen: str, marks: Sequence[np.ndarray], patients: Sequence[int]) -> np.ndarray:
    """For each scan, whether any slice of its patient is among those `seen`."""
    owners = np.repeat(patients, [len(some) for some in marks])
    return np.isin(patients, owners[np.isin(np.concatenate(marks), _stored(seen))])


def _stored(seen: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(seen), STORED)
