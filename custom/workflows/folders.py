"""Where a run reads and writes, and how its results take the place of earlier ones."""

import logging
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from custom import processes
from custom.data.phantom_sets import write_training_phantoms
from custom.errors import InputError
from custom.files import write_bytes
from custom.networks.model_file import ModelFile
from custom.paths import as_path, input_path

logger = logging.getLogger(__name__)
RESULTS = (
    "split.csv",
    "source_weights.csv",
    "nearest_source.csv",
    "settings.json",
    "predictions.csv",
    "metrics.json",
    "report.html",
    "model.pt",
)
NOTICE = "These files hold your paths, DICOM UIDs and slices, so they may hold patient data. model.pt holds none.\n"


def claim(output: Path) -> FileLock:
    """Create an output folder and keep other runs out of it for as long as the lock is held."""
    output.mkdir(parents=True, exist_ok=True)
    lock = FileLock(output / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {output}. Wait for it, or choose another --output_dir.") from None
    write_bytes(output / "PATIENT_DATA.txt", NOTICE.encode())
    return lock


def keep_earlier(folder: Path, names: Sequence[str]) -> None:
    """Copy whichever of these files exist to a new folder under `earlier`."""
    if present := [folder / name for name in names if (folder / name).exists()]:
        (folder / "earlier").mkdir(exist_ok=True)
        archive = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder / "earlier"))
        for file in present:
            shutil.copy2(file, archive)
        logger.info("The earlier %s: kept in %s", ", ".join(file.name for file in present), archive)


def holds_real_model(folder: Path) -> bool:
    try:
        return not ModelFile(folder / "model.pt").card.phantom
    except InputError:
        return (folder / "model.pt").exists()


class TrainingFolders:
    """With no `dataset_dir`, `dataset` and `source` are where the phantoms will be written.

    Args:
        name: of the default output folder, under the bundle's `runs`.
        installs: with no `output_dir`, the model also becomes the bundle's.
    """

    def __init__(
        self,
        bundle_root: Any,
        dataset_dir: Any,
        output_dir: Any,
        cache_dir: Any,
        source_dir: Any = None,
        name: str = "train",
        installs: bool = True,
    ) -> None:
        bundle = as_path("bundle_root", bundle_root)
        self.generated = dataset_dir is None
        default = bundle / "runs" / (f"{name}-phantom" if self.generated else name)
        self.output = default if output_dir is None else as_path("output_dir", output_dir)
        self.models = bundle / "models" if output_dir is None and installs else None
        self.cache = self.output / "cache" if cache_dir is None else as_path("cache_dir", cache_dir)
        self.source = None if source_dir is None else input_path("source_dir", source_dir, self.output, self.cache)
        if self.generated:
            if self.source is not None:
                raise InputError("--source_dir needs --dataset_dir, your own labelled scans. Give both or neither.")
            self.dataset, self.source = self.output / "phantoms" / "target", self.output / "phantoms" / "source"
        else:
            self.dataset = input_path("dataset_dir", dataset_dir, self.output, self.cache)
        if processes.leads():
            self.lock = claim(self.output)

    def generate_if_asked(self) -> None:
        if self.generated and processes.leads():
            logger.info("No --dataset_dir was given: training on generated phantom scans, at a small size.")
            write_training_phantoms(self.dataset.parent)
        processes.wait_for_all()  # nobody writes to the cache before the leader holds the folder

    def workspace(self, fingerprint: str, phantom: bool) -> Path:
        """The folder of an unfinished run. Results stay there until they are complete."""
        if phantom and holds_real_model(self.output):
            raise InputError(f"{self.output} holds a model trained on real scans. Give phantoms another --output_dir.")
        folder = self.output / "unfinished" / fingerprint
        if not folder.exists() and any(folder.parent.glob("*/resume.pt")):
            logger.info("Starting afresh: the unfinished run in %s had other settings or data.", folder.parent)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def publish(self, workspace: Path, phantom: bool) -> Path:
        """Move a finished run's results into place, and return the model's path."""
        keep_earlier(self.output, RESULTS)
        for name in RESULTS:
            if (workspace / name).exists():
                write_bytes(self.output / name, (workspace / name).read_bytes())
            else:
                (self.output / name).unlink(missing_ok=True)
        home = self.output
        if self.models is not None and phantom and holds_real_model(self.models):
            logger.info("%s was trained on real scans, so it stays in place.", self.models / "model.pt")
        elif self.models is not None:
            home = self.models
            keep_earlier(home, ["model.pt"])
            write_bytes(home / "model.pt", (workspace / "model.pt").read_bytes())
        return home / "model.pt"

    def release(self, workspace: Path) -> None:
        (workspace / "resume.pt").unlink(missing_ok=True)  # first, or a kill could leave a run with no model to resume
        shutil.rmtree(workspace)
        if not any(workspace.parent.iterdir()):
            workspace.parent.rmdir()
        self.lock.release()
