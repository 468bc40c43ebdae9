"""Group DICOM frames into stacks that hold each position once."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from custom.data.formats.dicom_header import Frame, Series
from custom.data.formats.dicom_volume import DicomScan, FrameDecoder, height_of
from custom.data.grouping import grouped, natural_order
from custom.data.scan import MIN_VOLUME_SLICES, Failed, Rejected, Scan, Skipped, check_size, unreadable

SAME_POSITION_MM = 0.05


def dicom_scans(frames: list[Frame]) -> Iterator[Scan]:
    for members in grouped(frames, _series_key):
        usable = [frame for frame in members if not frame.series.unsuitable]
        if not usable:  # otherwise a scout inside an axial series is no result of its own
            yield _rejected(members, Skipped(members[0].series.unsuitable))
            continue
        cut_short = [str(unreadable(frame.file, "it is cut short")) for frame in usable if not frame.complete]
        whole = [frame for frame in usable if frame.complete]
        if not whole:
            yield _rejected(usable, Failed(cut_short[0]))
            continue
        stacks = [stack for alike in _alike_in_geometry(whole) for stack in _separate(alike)]
        volumes = [stack for stack in stacks if len(stack) >= MIN_VOLUME_SLICES] or [max(stacks, key=len)]
        marks = Counter((_folder(frame), *_numbering(frame)) for stack in volumes for frame in stack)
        twice_over = max(marks.values()) > 1
        for part, stack in enumerate(volumes, 1):
            scan = _scan(stack)
            scan.doubts += list(dict.fromkeys(cut_short))[:3]
            scan.damaged = bool(cut_short)
            if len(volumes) > 1:
                scan.description = f"{scan.description} (part {part} of {len(volumes)})".strip()
                if twice_over:
                    scan.doubts.append("its two acquisitions could not be told apart, so their slices may be mixed")
            yield scan


def _series_key(frame: Frame) -> Hashable:
    series = frame.series
    return series.patient_key, series.study_uid, series.series_uid or _folder(frame), series.number


def _folder(frame: Frame) -> str:
    return os.path.dirname(frame.file)


def _numbering(frame: Frame) -> tuple[Hashable, ...]:
    return frame.position, frame.instance, frame.number, frame.acquisition


def _alike_in_geometry(frames: list[Frame]) -> list[list[Frame]]:
    """Group by matrix and orientation, allowing for rounding in the direction cosines."""
    kinds: list[Series] = []

    @cache
    def kind_of(series: Series) -> int:
        for index, kind in enumerate(kinds):
            if kind.shape == series.shape and np.allclose(kind.orientation or 0, series.orientation or 0, atol=0.02):
                return index
        kinds.append(series)
        return len(kinds) - 1

    return grouped(frames, lambda frame: kind_of(frame.series))


def _separate(frames: list[Frame]) -> list[list[Frame]]:
    """Drop copies, and split acquisitions that share a series UID."""
    frames = sorted(frames, key=lambda frame: (frame.instance or 0, frame.number, len(frame.file), frame.file))
    decode = FrameDecoder()

    @cache
    def content(frame: Frame) -> Hashable:
        try:
            return frame.position, hashlib.sha1(decode(frame.file, frame.number).tobytes()).digest()
        except Failed:
            return frame

    def originals(some: list[Frame]) -> list[Frame]:
        twins = grouped(some, _numbering)
        return [copies[0] for alike in twins for copies in (grouped(alike, content) if len(alike) > 1 else [alike])]

    places = grouped(frames, _folder) if _folders_clash(originals(frames)) else [frames]
    acquisitions = [acquisition for place in places for acquisition in _by_acquisition(originals(place))]
    stacks = [layer for acquisition in acquisitions for layer in _by_repeat(acquisition)]
    kept: list[list[Frame]] = []
    kept_at = defaultdict[Hashable, list[Frame]](list)
    for stack in sorted(stacks, key=len, reverse=True):
        if not all(any(content(frame) == content(other) for other in kept_at[frame.position]) for frame in stack):
            kept.append(stack)
            for frame in stack:
                kept_at[frame.position].append(frame)
    return kept


def _folders_clash(frames: list[Frame]) -> bool:
    """A series may span folders, but anonymisers also give different scans one UID: then their numbers clash."""
    folders = grouped(frames, _folder)
    for mark in (lambda frame: frame.instance, lambda frame: frame.position):
        seen = Counter(value for folder in folders for value in set(map(mark, folder)) - {None})
        if sum(count > 1 for count in seen.values()) > min(map(len, folders)) / 2:
            return True
    return False


def _by_acquisition(frames: list[Frame]) -> list[list[Frame]]:
    """Sequential scans number each table step, so only acquisitions over the same ground are separate."""
    parts = grouped(frames, lambda frame: frame.acquisition)
    if len(parts) == 1 or not _placed(frames):
        return [frames]
    spans = sorted((min(heights), max(heights)) for heights in ([*map(height_of, part)] for part in parts))
    for (low, high), (next_low, next_high) in pairwise(spans):
        if min(high, next_high) - next_low > max(high - low, next_high - next_low) / 4:
            return parts
    return [frames]


def _by_repeat(frames: list[Frame]) -> list[list[Frame]]:
    """The first frame at each position is one stack, the second another, by instance number."""
    if not _placed(frames):
        return [frames]
    heights = np.array([height_of(frame) for frame in frames])
    order = heights.argsort()
    places = np.empty(len(frames), int)
    places[order] = np.cumsum(np.diff(heights[order], prepend=-np.inf) > SAME_POSITION_MM)
    layers, visits = defaultdict(list), Counter[int]()
    for frame, place in zip(frames, places.tolist(), strict=True):
        layers[visits[place]].append(frame)
        visits[place] += 1
    return list(layers.values())


def _placed(frames: list[Frame]) -> bool:
    """Some exporters write one dummy position for every slice."""
    positions = {frame.position for frame in frames}
    return None not in positions and (len(positions) > 1 or len(frames) == 1)


def _scan(frames: list[Frame]) -> Scan:
    series, doubts, depths = frames[0].series, [], None
    try:
        check_size(len(frames), *series.shape)
    except Failed as error:
        return _rejected(frames, error)
    if _placed(frames):
        frames = sorted(frames, key=height_of, reverse=True)
        depths = height_of(frames[0]) - np.array([height_of(frame) for frame in frames])
    else:
        frames = sorted(frames, key=lambda frame: (frame.instance or 0, natural_order(frame.file), frame.number))
        doubts.append("slice positions are missing, so the slice order is a guess")
    if series.orientation is None:
        doubts.append("the orientation is missing")
    if series.offset_unknown:
        doubts.append("the rescale tags are missing, so values were read as HU + 1024")
    return DicomScan(
        **_described(frames),
        slice_count=len(frames),
        doubts=doubts,
        series=series,
        numbers=[frame.number for frame in frames],
        depths=depths,
    )


def _rejected(frames: list[Frame], rejection: Rejected) -> Scan:
    return Scan(**_described(frames), rejection=rejection)


def _described(frames: list[Frame]) -> dict:
    files, series = [frame.file for frame in frames], frames[0].series
    return {
        "path": Path(files[0] if len(set(files)) == 1 else os.path.commonpath({*map(_folder, frames)})),
        "files": files,
        "study_uid": series.study_uid,
        "series_uid": series.series_uid,
        "description": series.description,
        "patient_key": series.patient_key,
        "scanner": series.scanner,
        "phantom": series.phantom,
    }
