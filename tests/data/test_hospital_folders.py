"""Folders whose right outcome is something other than the plain scan's."""

import gzip
import os
import tracemalloc

import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from pydicom.fileset import FileSet

from custom.data.discovery import MAX_DEPTH, find_scans
from custom.data.phantom_sets import dicom_slices, nifti_image, write_dicom
from custom.data.phantoms import chest_phantom
from tests.encodings import Truth, plain, save_nifti, store, transcode
from tests.support import outcomes


@pytest.fixture(scope="module")
def scan():
    made = chest_phantom("pneumonia", np.random.default_rng(0), slices=40)
    return Truth.of(made.voxels, made.spacing)


def voxels_of(found):
    volume = found.open()
    return np.stack([volume.read(index) for index in range(volume.count)])


def edited(datasets, **tags):
    for dataset in datasets:
        dataset.update(tags)
    return datasets


def test_a_dicomdir_export_is_one_scan(scan, tmp_path):
    export = FileSet()
    for dataset in edited(scan.datasets(), StudyDate="20200101", StudyTime="1200", StudyID="1", SeriesNumber=1):
        export.add(dataset)
    export.write(tmp_path)
    assert (tmp_path / "DICOMDIR").exists() and outcomes(tmp_path) == [("ok", "")]


@pytest.mark.parametrize("differing", [{"SeriesInstanceUID": "1.2.3"}, {"PatientID": "another"}])
def test_several_series_or_patients_in_one_folder_get_a_row_each(scan, differing, tmp_path):
    write_dicom(tmp_path, scan.datasets() + edited(scan.datasets(), **differing))
    assert outcomes(tmp_path) == [("ok", "")] * 2


@pytest.mark.parametrize("told_apart_by", ["acquisition", "acquisition, offset", "instance", "folder"])
def test_two_acquisitions_in_one_series_are_separated(scan, told_apart_by, tmp_path):
    other = scan.voxels.copy()
    other[10:] += 5  # the first ten slices are identical in both
    first, second = scan.datasets(), dicom_slices(other, scan.spacing, "scan")
    for dataset in second:
        if told_apart_by.startswith("acquisition"):
            dataset.AcquisitionNumber = 2
            dataset.ImagePositionPatient[2] += 0.5 * told_apart_by.endswith("offset")
        elif told_apart_by == "instance":
            dataset.InstanceNumber += 100
    if told_apart_by == "folder":
        write_dicom(tmp_path / "a", first), write_dicom(tmp_path / "b", second)
    else:
        write_dicom(tmp_path, [dataset for pair in zip(second, first, strict=True) for dataset in pair])
    found = sorted(map(voxels_of, find_scans(tmp_path)), key=np.sum)
    assert np.array_equal(found, [scan.voxels, other])


def test_acquisitions_that_nothing_tells_apart_are_not_ok(scan, tmp_path):
    write_dicom(tmp_path, scan.datasets() + dicom_slices(scan.voxels + 5, scan.spacing, "scan"))
    assert [(status, "could not be told apart" in reason) for status, reason in outcomes(tmp_path)] == [
        ("review", True)
    ] * 2


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "scout"),
        ({"ImageType": ["DERIVED", "SECONDARY", "DOSE_INFO"]}, "dose screen"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "ImageOrientationPatient": None}, "screen capture"),
        ({"SOPClassUID": uid.XRayRadiationDoseSRStorage, "Modality": "SR"}, "structured report"),
        ({"SOPClassUID": uid.MRImageStorage, "Modality": "MR"}, "MR image"),
        ({"Modality": "DX"}, "X-ray"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}, "coronal reformat"),
        ({"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MIP"]}, "intensity projection"),
    ],
)
def test_what_is_not_an_axial_ct_is_skipped_with_its_reason(scan, tags, reason, tmp_path):
    write_dicom(tmp_path, edited(scan.datasets(), **tags))
    ((status, given),) = outcomes(tmp_path)
    assert status == "skipped" and reason in given


def test_a_scout_inside_a_series_is_not_one_of_its_slices(scan, tmp_path):
    write_dicom(tmp_path, edited(scan.datasets()[:1], ImageOrientationPatient=[1, 0, 0, 0, 0, -1]) + scan.datasets())
    assert np.array_equal([*map(voxels_of, find_scans(tmp_path))], [scan.voxels])


def test_text_and_system_files_are_ignored(scan, tmp_path):
    plain(scan, tmp_path)
    others = {
        "notes.txt": b"BMI 24",
        "a.xml": b"<a/>",
        ".DS_Store": bytes(99),
        "._0001.dcm": b"\0\5\x16\7",
        "LOCK": b"",
    }
    for name, content in {**others, "log.gz": gzip.compress(b"text"), "Thumbs.db": b"\xd0\xcf\x11\xe0"}.items():
        (tmp_path / name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe")
    assert outcomes(tmp_path) == [("ok", "")]


def test_changing_thickness_and_non_square_pixels_are_placed_by_position(scan, tmp_path):
    kept = [*range(20), *range(20, 40, 3)]
    squeezed = dicom_slices(scan.voxels.repeat(2, axis=2), (*scan.spacing[:2], scan.spacing[2] / 2), "scan")
    write_dicom(tmp_path / "uneven", [squeezed[index] for index in kept]), plain(scan, tmp_path / "even")
    even, uneven = (outcomes(tmp_path / name, slices=6, whole=True)[0] for name in ("even", "uneven"))
    assert uneven.doubts == []
    assert np.abs(np.array(kept)[uneven.indices] - even.indices).max() <= 2
    alike = [
        (mine, even.indices.index(kept[index]))
        for mine, index in enumerate(uneven.indices)
        if kept[index] in even.indices
    ]
    assert alike and all(np.abs(uneven.pixels[a].astype(int) - even.pixels[b]).mean() < 4 for a, b in alike)


@pytest.mark.parametrize("missing", [range(15, 22), range(1, 4), [*range(10, 14), *range(15, 19)]])
def test_missing_slices_mean_review(scan, missing, tmp_path):
    write_dicom(tmp_path, [dataset for index, dataset in enumerate(scan.datasets()) if index not in missing])
    ((status, reason),) = outcomes(tmp_path)
    assert status == "review" and "slices are missing" in reason


@pytest.mark.parametrize("syntax", [None, "JPEGLosslessProcess14_1"])
@pytest.mark.parametrize("bytes_left", [0, 100, 140, 400, 600, 700, 800, 3000, -2])
def test_a_half_copied_slice_is_named_even_if_it_would_not_be_sampled(scan, syntax, bytes_left, tmp_path):
    plain(scan, tmp_path)
    if syntax:
        transcode(tmp_path, syntax)
    file = tmp_path / "0002.dcm"
    file.write_bytes(file.read_bytes()[: bytes_left * (1 if bytes_left >= 0 else 10)])
    ((status, reason),) = outcomes(tmp_path)
    assert status == "review" and "0002.dcm" in reason


def test_damaged_files_on_their_own_fail_by_name(scan, tmp_path):
    save_nifti(nifti_image(*scan), tmp_path, "a.nii.gz"), save_nifti(nifti_image(*scan), tmp_path, "b.nii")
    for file in list(tmp_path.iterdir()):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    (tmp_path / "c.dcm").touch(), (tmp_path / "d.png").write_bytes(b"\x89PNG\r\n"), (tmp_path / "e").symlink_to("gone")
    found = [(status, reason.split()[0]) for status, reason in outcomes(tmp_path)]
    assert found == [("failed", name) for name in ("a.nii.gz", "b.nii", "c.dcm", "d.png", "e")]


def test_an_archive_is_reported_rather_than_ignored(tmp_path):
    (tmp_path / "export.zip").write_bytes(b"PK\3\4")
    assert [status for status, _ in outcomes(tmp_path)] == ["skipped"]


def test_three_slices_are_not_a_volume(scan, tmp_path):
    write_dicom(tmp_path, scan.datasets()[18:21])
    assert outcomes(tmp_path) == [("skipped", "not a volume: fewer than 4 slices")]


def test_offset_values_with_no_rescale_tags_are_read_but_flagged(scan, tmp_path):
    datasets = scan.datasets()
    for dataset in datasets:
        del dataset.RescaleSlope, dataset.RescaleIntercept
    write_dicom(tmp_path, datasets)
    assert np.array_equal(voxels_of(find_scans(tmp_path)[0]), scan.voxels) and outcomes(tmp_path)[0][0] == "review"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda hu: (hu > -500).astype(np.uint8), "a mask"),
        (lambda hu: np.stack([hu, hu]), "4D"),
        (lambda hu: (hu + 1024) / np.float32(2000), "not in Hounsfield units"),
        (lambda hu: hu + 1024, "not in Hounsfield units"),
        (lambda hu: hu - 1024, "not in Hounsfield units"),
        (lambda hu: np.zeros_like(hu), "blank"),
    ],
)
def test_a_nifti_that_is_not_a_ct_volume_is_skipped(scan, change, reason, tmp_path):
    save_nifti(nifti_image(change(scan.voxels), scan.spacing), tmp_path)
    ((status, given),) = outcomes(tmp_path)
    assert status == "skipped" and reason in given


def test_slice_images_of_every_kind_are_read_in_natural_order(scan, tmp_path):
    grey = np.interp(scan.voxels, (-1350, 150), (0, 255)).astype(np.uint8)
    savers = [
        lambda pixels, stem: Image.fromarray(pixels).save(f"{stem}.png"),
        lambda pixels, stem: Image.fromarray(pixels).save(f"{stem}.JPG", quality=100),
        lambda pixels, stem: Image.fromarray(pixels).convert("RGB").save(f"{stem}.bmp"),
        lambda pixels, stem: Image.fromarray(pixels).convert("RGBA").save(f"{stem}.png"),
        lambda pixels, stem: Image.fromarray(pixels.astype(np.uint16) * 257).save(f"{stem}.png"),
        lambda pixels, stem: Image.fromarray(pixels).save(f"{stem}.png", "JPEG", quality=100),
    ]
    for index, pixels in enumerate(grey):
        savers[index % len(savers)](pixels, tmp_path / str(index + 1))
    (tmp_path / "1 - Copy.png").write_bytes((tmp_path / "1.png").read_bytes())
    assert np.abs(voxels_of(find_scans(tmp_path)[0]) * 255 - grey).max() < 2.1
    assert outcomes(tmp_path) == [("ok", "")]


@pytest.mark.parametrize("offset", [1024, 32768])
def test_16_bit_images_that_hold_hu_give_hu(scan, offset, tmp_path):
    for index, pixels in enumerate(scan.voxels):
        Image.fromarray((pixels.astype(int) + offset).astype(np.uint16)).save(tmp_path / f"{index}.png")
    assert np.array_equal(voxels_of(find_scans(tmp_path)[0]), scan.voxels)


def test_headers_that_claim_too_much_are_refused_before_any_allocation(scan, tmp_path):
    for name, shape in (("a.nii.gz", (30_000,) * 3), ("b.nii.gz", (1000,) * 3)):
        header = nibabel.Nifti1Header()
        header.set_data_shape(shape)
        (tmp_path / name).write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    for name, tags in (("c", {"NumberOfFrames": 2_000_000_000}), ("d", {"Rows": 65_535, "Columns": 65_535})):
        write_dicom(tmp_path / name, edited(scan.datasets(name)[:1], **tags))
    Image.new("1", (9000, 9000)).save(tmp_path / "e.png")
    tracemalloc.start()
    found, peak = outcomes(tmp_path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [(status, "too large" in reason) for status, reason in found] == [("failed", n != 1) for n in range(5)]
    assert peak < 20e6


def test_a_code_stream_larger_than_its_header_fails(scan, tmp_path):
    datasets = scan.datasets()
    for dataset in datasets:
        store(dataset, dataset.pixel_array)
    write_dicom(tmp_path, datasets), transcode(tmp_path, "JPEGLosslessProcess14_1")
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes().replace(b"\x28\0\x10\0US\2\0\x60\0", b"\x28\0\x10\0US\2\0\x30\0"))
    assert outcomes(tmp_path)[0][0] == "failed"


def test_link_loops_end_and_depth_is_limited(scan, tmp_path):
    plain(scan, tmp_path / "real")
    (tmp_path / "real/loop").symlink_to(tmp_path), (tmp_path / "alias").symlink_to(tmp_path / "real")
    tmp_path.joinpath(*"z" * (MAX_DEPTH + 5)).mkdir(parents=True)
    found, too_deep = find_scans(tmp_path)
    assert (found.name(tmp_path), found.slice_count) == ("real", 40)
    assert f"more than {MAX_DEPTH} folders deep" in str(too_deep.rejection)


def test_headers_read_in_several_processes_give_the_same_scans(scan, tmp_path, monkeypatch):
    plain(scan, tmp_path / "a"), plain(scan, tmp_path / "b"), save_nifti(nifti_image(*scan), tmp_path)
    (tmp_path / "b/0007.dcm").write_bytes(b""), (tmp_path / "c.zip").touch()
    alone = [(found.identity(), found.stamp()) for found in find_scans(tmp_path)]
    monkeypatch.setattr("custom.data.discovery.FILES_A_TASK", 7)
    assert len(alone) == 4 and [(found.identity(), found.stamp()) for found in find_scans(tmp_path)] == alone
