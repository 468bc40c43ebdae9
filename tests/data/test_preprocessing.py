import os

import nibabel
import numpy as np
import pytest
import torch

from custom.data.augmentation import ScanAugmentation
from custom.data.batches import Batch, BatchStream, CachedCases
from custom.data.cache import ScanCache
from custom.data.discovery import find_scans
from custom.data.labels import read_labelled_set
from custom.data.phantom_sets import dicom_slices, nifti_image, write_dicom
from custom.data.phantoms import chest_phantom
from custom.data.preprocessing import ScanPreprocessing

PREPROCESSING = ScanPreprocessing(size=64, slices=8)


@pytest.fixture(scope="module")
def phantom():
    return chest_phantom("pneumonia", np.random.default_rng(0), slices=40, size=128)


def saved(path, voxels, spacing):
    nibabel.save(nifti_image(voxels, spacing), path)
    return find_scans(path)[0]


def test_dicom_and_nifti_give_back_the_voxels(phantom, tmp_path):
    write_dicom(tmp_path / "series", dicom_slices(phantom.voxels, phantom.spacing, "a"))
    saved(tmp_path / "volume.nii.gz", phantom.voxels, phantom.spacing)
    series, volume = (scan.open() for scan in find_scans(tmp_path))
    for found in (series, volume):
        assert np.array_equal([found.read(index) for index in range(found.count)], phantom.voxels)
        assert (found.depths[1], *found.spacing) == pytest.approx(phantom.spacing)


def test_slices_cover_the_lungs_and_leave_out_a_long_abdomen(phantom, tmp_path):
    voxels = np.concatenate([phantom.voxels, phantom.voxels[[-1] * 40]])
    indices = PREPROCESSING(saved(tmp_path / "long.nii", voxels, phantom.spacing)).indices
    lungs = np.flatnonzero(phantom.lungs.any(axis=(1, 2)))
    assert len(indices) == 8 and np.ptp(np.diff(indices)) <= 1
    assert abs(indices[0] - lungs[0]) <= 3 and abs(indices[-1] - lungs[-1]) <= 3


def test_the_crop_removes_the_field_of_view(phantom, tmp_path):
    wide = np.pad(phantom.voxels, ((0, 0), (20, 44), (50, 14)), constant_values=-1000)
    tight, loose = (
        PREPROCESSING(saved(tmp_path / f"{len(voxels[0])}.nii", voxels, phantom.spacing)).pixels.astype(float)
        for voxels in (phantom.voxels, wide)
    )
    assert np.abs(tight - loose).mean() < 8
    assert np.flatnonzero((tight < 150).any(axis=(0, 1)))[[0, -1]] == pytest.approx([7, 56], abs=2)  # 0.78 of the body


def test_the_cache_decodes_once_and_notices_a_change_that_keeps_size_and_date(phantom, tmp_path, monkeypatch):
    path, cache, calls = tmp_path / "scan.nii", ScanCache(tmp_path / "cache", PREPROCESSING), []
    original = ScanPreprocessing.__call__
    monkeypatch.setattr(ScanPreprocessing, "__call__", lambda *arguments: calls.append(1) or original(*arguments))
    scan = saved(path, phantom.voxels, phantom.spacing)
    first, before = cache.fill(scan).content, path.stat()
    assert (cache.fill(scan).content, len(calls)) == (first, 1)
    next(cache.folder.iterdir()).write_bytes(b"damaged")
    assert (cache.fill(scan).content, len(calls)) == (first, 2)
    saved(path, phantom.voxels[..., ::-1], phantom.spacing)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.fill(scan).content != first
    other = ScanCache(cache.folder, ScanPreprocessing(32, 8))
    other.fill(scan)
    assert (other(scan).pixels.shape, cache(scan).pixels.shape) == ((8, 32, 32), (8, 64, 64))


def test_each_pass_holds_every_scan_once_and_classes_weigh_the_same(phantom_sets, tmp_path):
    labelled, cache = read_labelled_set(phantom_sets["dataset_dir"]), ScanCache(tmp_path, PREPROCESSING)
    dataset = CachedCases(labelled.cases[4:], labelled.classes, cache)
    for scan in dataset.scans:
        cache.fill(scan)
    stream = BatchStream(dataset, batch_size=4, seed=[0])
    first, second = (torch.cat([stream[step].rows for step in steps]).tolist() for steps in (range(4), range(4, 8)))
    assert first != second and sorted(first) == sorted(second) == list(range(14))
    assert (dataset.class_weights() * torch.tensor([2, 6, 6])).tolist() == pytest.approx([14 / 3] * 3)


def test_steps_see_other_slices_of_a_scan_each_time_and_the_same_when_repeated(phantom_sets, tmp_path):
    labelled, cache = read_labelled_set(phantom_sets["dataset_dir"]), ScanCache(tmp_path, PREPROCESSING)
    dataset = CachedCases(labelled.cases[:1], labelled.classes, cache)
    cache.fill(dataset.scans[0])
    stream, whole = BatchStream(dataset, 1, [0], slices=3), dataset.batch([0]).slices
    seen = [
        [int((whole == one).flatten(1).all(1).nonzero()) for one in stream[step].slices] for step in [*range(30), 0]
    ]
    assert seen[0] == seen[-1] and {index for step in seen for index in step} == set(range(8))
    assert all(set(np.diff(step)) <= {2, 3} and len(step) == 3 for step in seen)


def test_augmentation_treats_a_scans_slices_alike_and_never_mixes_scans():
    torch.manual_seed(0)
    lengths, pattern = torch.tensor([3, 2, 4] * 4), torch.randint(256, (1, 1, 16, 16), dtype=torch.uint8)
    moved = ScanAugmentation(noise=0)(Batch(pattern.repeat(36, 1, 1, 1), lengths, None, None)).slices
    assert torch.equal(moved.unique_consecutive(dim=0, return_counts=True)[1], lengths)
    numbered = torch.arange(36, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 1, 16, 16)
    order = ScanAugmentation(*[0] * 8)(Batch(numbered, lengths, None, None)).slices[:, 0, 0, 0]
    assert order.tolist() != list(range(36))
    assert torch.cat([scan.sort().values for scan in order.split(lengths.tolist())]).tolist() == list(range(36))
