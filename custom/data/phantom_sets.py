"""Write phantoms as DICOM, NIfTI and PNG files."""

from pathlib import Path

import nibabel
import numpy as np
from PIL import Image, ImageDraw
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

from custom.data.phantoms import CLASSES, Phantom, chest_phantom
from custom.data.scan import PHANTOM_MARK
from custom.files import csv_bytes, write_bytes

FLAWS = ("", "", "", "", "", "", "", "flipped label", "drawn over", "not a chest")


def dicom_slices(voxels: np.ndarray, spacing: tuple[float, float, float], name: str) -> list[Dataset]:
    """A CT series from HU [slices, rows, columns] that run from head to feet. Its UIDs follow from `name`."""
    study, series, frame = (uid.generate_uid(entropy_srcs=[name, part]) for part in ("study", "series", "frame"))
    datasets = []
    for index, pixels in enumerate(voxels):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.SOPClassUID = uid.CTImageStorage
        dataset.SOPInstanceUID = uid.generate_uid(entropy_srcs=[name, str(index)])
        dataset.StudyInstanceUID = study
        dataset.SeriesInstanceUID = series
        dataset.FrameOfReferenceUID = frame
        dataset.PatientID = name
        dataset.Modality = "CT"
        dataset.Manufacturer = PHANTOM_MARK
        dataset.SeriesDescription = "Chest phantom"
        dataset.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
        dataset.InstanceNumber = index + 1
        dataset.ImagePositionPatient = [0, 0, round(-index * spacing[0], 4)]
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        dataset.PixelSpacing = [round(step, 6) for step in spacing[1:]]
        dataset.SliceThickness = round(spacing[0], 4)
        dataset.RescaleSlope = 1
        dataset.RescaleIntercept = -1024
        stored = (pixels.clip(-1024) + 1024).astype(np.uint16)
        dataset.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
        datasets.append(dataset)
    return datasets


def write_dicom(folder: Path, datasets: list[Dataset]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, dataset in enumerate(datasets, 1):
        dataset.save_as(folder / f"{number:04d}.dcm", enforce_file_format=True)


def nifti_image(voxels: np.ndarray, spacing: tuple[float, float, float]) -> nibabel.Nifti1Image:
    image = nibabel.Nifti1Image(voxels.T, np.diag([-spacing[2], -spacing[1], -spacing[0], 1]))
    image.header["descrip"] = PHANTOM_MARK
    return image


def write_phantom_scans(folder: Path, patients_per_class: int, seed: int) -> None:
    """A folder per class, whose patients are DICOM series and NIfTI files in turn."""
    generator = np.random.default_rng(seed)
    for label in CLASSES:
        for number in range(patients_per_class):
            phantom = chest_phantom(label, generator, slices=int(generator.integers(20, 29)))
            path = folder / label / f"{label}-{seed}-{number:02d}"
            if number % 2:
                nibabel.save(nifti_image(phantom.voxels, phantom.spacing), path.with_suffix(".nii.gz"))
            else:
                write_dicom(path, dicom_slices(phantom.voxels, phantom.spacing, path.name))


def write_phantom_source(folder: Path, count: int, seed: int) -> None:
    """2D pictures, three in ten of them bad. The `flaw` column of labels.csv tells which; training ignores it."""
    generator, rows = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        diseased, flaw = number % 2 == 0, FLAWS[number // 2 % len(FLAWS)]
        phantom = chest_phantom("covid" if diseased else "normal", generator, slices=7)
        _picture(phantom, flaw, generator).save(folder / f"{number:03d}.png")
        rows.append((f"{number:03d}.png", "covid" if diseased != (flaw == "flipped label") else "normal", flaw))
    write_bytes(folder / "labels.csv", csv_bytes([("path", "label", "flaw"), *rows]))


def _picture(phantom: Phantom, flaw: str, generator: np.random.Generator) -> Image.Image:
    pixels = phantom.voxels[len(phantom.voxels) // 2]
    image = Image.fromarray(np.interp(pixels, (-1350, 150), (0, 255)).astype(np.uint8))
    if flaw == "not a chest":
        return Image.fromarray(generator.integers(256, size=(6, 6), dtype=np.uint8)).resize(image.size)
    if flaw == "drawn over":
        for left, top in generator.integers(10, image.width - 35, size=(4, 2)).tolist():
            ImageDraw.Draw(image).rectangle((left, top, left + 25, top + 20), outline=255, width=3)
    return image


def write_training_phantoms(folder: Path) -> None:
    """`target` and `source` under `folder`. The same every time, so that an interrupted run can resume."""
    if not (folder / "source" / "labels.csv").exists():  # the last file written
        write_phantom_scans(folder / "target", patients_per_class=30, seed=0)
        write_phantom_source(folder / "source", count=60, seed=1)
