"""Preprocessed scans on disk, so that each is decoded once and none is held in memory."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from custom import __version__
from custom.data.preprocessing import Prepared, ScanPreprocessing
from custom.data.scan import Scan
from custom.files import digest, replacing


class Entry(NamedTuple):
    """A cached scan without its pixels; `content` is their digest."""

    content: str
    slices: int
    marks: np.ndarray


class ScanCache:
    """Each file is a .npy array followed by a line of JSON. `expect` is passed on to the preprocessing."""

    def __init__(self, folder: Path, preprocessing: ScanPreprocessing, expect: str | None = None) -> None:
        self.folder = Path(folder)
        self.preprocessing, self.expect = preprocessing, expect
        self._recipe = digest(__version__, type(preprocessing).__qualname__, preprocessing.settings(), expect)

    def fill(self, scan: Scan) -> Entry:
        """Preprocess a scan unless its entry is intact and its files are unchanged."""
        stamp = scan.stamp()
        try:
            prepared, seal = self._read(scan)
            intact = seal == [stamp, content := _content(prepared)]
        except Exception:  # missing or damaged: either way it is made again
            intact = False
        if not intact:
            prepared = self.preprocessing(scan, self.expect)
            content, facts = _content(prepared), dict(vars(prepared))
            with replacing(self._file(scan), durable=False) as stream:
                np.save(stream, facts.pop("pixels"))
                stream.write(json.dumps([facts, [stamp, content]]).encode())
        return Entry(content, len(prepared.pixels), np.array(prepared.marks, np.int64))

    def __call__(self, scan: Scan) -> Prepared:
        return self._read(scan)[0]

    def pixels(self, scan: Scan) -> np.ndarray:
        """Mapped, so that only the slices that are used are read."""
        return np.load(self._file(scan), mmap_mode="r")

    def _read(self, scan: Scan) -> tuple[Prepared, Any]:
        with self._file(scan).open("rb") as stream:
            pixels = np.load(stream)
            facts, seal = json.load(stream)
        return Prepared(pixels, **facts), seal

    def _file(self, scan: Scan) -> Path:
        return self.folder / f"{digest(self._recipe, scan.identity())}.npy"


def _content(prepared: Prepared) -> str:
    return hashlib.sha1(prepared.pixels.data).hexdigest()
