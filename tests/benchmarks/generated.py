"""Large sets of phantom scans, written once."""

from functools import partial

import numpy as np

from custom.data.phantom_sets import nifti_image
from custom.data.phantoms import CLASSES, chest_phantom
from custom.files import write_bytes
from custom.parallel import map_in_processes


def write_scans(folder, count, **shape):
    """Each scan's path, label and patient."""
    paths = [folder / CLASSES[number % len(CLASSES)] / f"{number}.nii" for number in range(count)]
    with map_in_processes(partial(_write_scan, **shape), paths) as written:
        return list(written)


def _write_scan(path, **shape):
    if not path.exists():
        phantom = chest_phantom(path.parent.name, np.random.default_rng(int(path.stem)), **shape)
        write_bytes(path, nifti_image(phantom.voxels, phantom.spacing).to_bytes())
    return path, path.parent.name, path.stem
