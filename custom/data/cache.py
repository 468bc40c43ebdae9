"""Preprocessed scans on disk, so that each is decoded once and none is held in memory."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np

from custom import __version__
from custom.data.preprocessing import Prepared, ScanPreprocessing
from custom.data.scan import Scan
from custom.files import digest, replacing


class ScanCache:
    """`expect` is passed on to the preprocessing."""

    def __init__(self, folder: Path, preprocessing: ScanPreprocessing, expect: str | None = None) -> None:
        self.folder = Path(folder)
        self.preprocessing, self.expect = preprocessing, expect
        self._recipe = digest(__version__, type(preprocessing).__qualname__, preprocessing.settings(), expect)

    def fill(self, scan: Scan) -> str:
        """Preprocess a scan unless its entry is intact and its files are unchanged; return a digest of the pixels."""
        stamp = scan.stamp()
        try:
            prepared, stored_stamp = self._read(scan)
        except Exception:  # missing or damaged: either way it is made again
            stored_stamp = None
        if stored_stamp != stamp:
            prepared = self.preprocessing(scan, self.expect)
            facts = asdict(prepared)
            with replacing(self._file(scan), durable=False) as stream:
                np.savez(stream, pixels=facts.pop("pixels"), facts=json.dumps(facts), stamp=stamp)
        return hashlib.sha1(prepared.pixels.tobytes()).hexdigest()

    def __call__(self, scan: Scan) -> Prepared:
        return self._read(scan)[0]

    def _read(self, scan: Scan) -> tuple[Prepared, str]:
        with self._file(scan).open("rb") as stream, np.load(stream) as entry:
            return Prepared(entry["pixels"], **json.loads(entry["facts"].item())), entry["stamp"].item()

    def _file(self, scan: Scan) -> Path:
        return self.folder / f"{digest(self._recipe, scan.identity())}.npz"
