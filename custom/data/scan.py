"""What every reader produces: a `Scan` from headers alone, and a `Volume` that decodes slices on demand."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from custom.files import digest

MIN_VOLUME_SLICES = 4
MAX_SLICES = 10_000
MAX_SIDE = 8_192
MAX_VOXELS = 2_500_000_000
PHANTOM_MARK = "pneumonia-ct phantom"
AIR_HU = -1000.0


class Rejected(Exception):
    """A scan gets no prediction. The message is the reason, and holds no patient tag."""

    status: str


class Skipped(Rejected):
    """Readable, but not a chest CT volume."""

    status = "skipped"


class Failed(Rejected):
    """Unreadable."""

    status = "failed"


def check_size(slices: int, rows: int, columns: int) -> None:
    """Refuse what a header claims before anything is allocated for it."""
    if min(slices, rows, columns) < 1:
        raise Failed("the header describes an empty image")
    if slices > MAX_SLICES or max(rows, columns) > MAX_SIDE or slices * rows * columns > MAX_VOXELS:
        raise Failed(
            f"too large: {slices} slices of {rows} x {columns}; the limits are {MAX_SLICES:,} slices, "
            f"{MAX_SIDE:,} pixels a side and {MAX_VOXELS:,} voxels"
        )


@dataclass
class Volume:
    """Axial slices from head to feet, with the front at the top and the patient's right on the left.

    Attributes:
        read: slice index to float32 [H, W]: HU if `hounsfield`, otherwise display grey in [0, 1].
        depths: [count] mm below the first slice, where the format tells.
        spacing: mm between rows and between columns, where the format tells.
    """

    count: int
    read: Callable[[int], np.ndarray]
    hounsfield: bool = True
    depths: np.ndarray | None = None
    spacing: tuple[float, float] | None = None


@dataclass(kw_only=True)
class Scan:
    """A series, a volume file, a stack of images, or an item that was rejected on sight.

    Attributes:
        patient_key: a digest of the patient tag, used only in memory to keep a patient in one split.
        damaged: some of its files could not be read; `doubts` names them.
        doubts: reasons why a person should look at the result.
    """

    path: Path
    files: list[str]
    slice_count: int = 0
    study_uid: str = ""
    series_uid: str = ""
    description: str = ""
    patient_key: str = ""
    scanner: str = ""
    phantom: bool = False
    damaged: bool = False
    doubts: list[str] = field(default_factory=list)
    rejection: Rejected | None = None

    def open(self) -> Volume:
        if self.rejection is not None:
            raise type(self.rejection)(str(self.rejection))
        return self._open()

    def _open(self) -> Volume:
        raise NotImplementedError

    def name(self, root: Path) -> str:
        return self.path.relative_to(root).as_posix() if self.path.is_relative_to(root) else str(self.path)

    def identity(self) -> str:
        """The same for as long as this is the same scan in the same place."""
        return digest(self.files[0], self.series_uid, self.description)

    def stamp(self) -> str:
        """Changes when a file does; ctime catches copies that keep the size and the modification time."""
        try:
            states = [(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(os.stat, self.files)]
        except OSError:
            states = []
        return digest(self.files, states, self.doubts, str(self.rejection))


def unreadable(file: str, cause: str) -> Failed:
    return Failed(f"{os.path.basename(file)} cannot be read ({cause})")


def rejected_file(file: str, rejection: Rejected) -> Scan:
    return Scan(path=Path(file), files=[file], rejection=rejection)
