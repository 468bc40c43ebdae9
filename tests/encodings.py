"""One scan, saved in every way that hospitals save it. Each function writes `scan` under `folder`."""

import itertools
import random
from typing import NamedTuple

import gdcm
import nibabel
import numpy as np
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from pydicom import Dataset, uid

from custom.data.phantom_sets import dicom_slices, nifti_image, write_dicom

ENCODINGS = {}


class Truth(NamedTuple):
    """HU [slices, rows, columns], head first and front up, with -1024 outside the round field of view."""

    voxels: np.ndarray
    spacing: tuple

    @classmethod
    def of(cls, voxels, spacing):
        return cls(np.where(outside_the_field(voxels), -1024, voxels.clip(-1024, 3000)).astype(np.int16), spacing)

    def datasets(self, name="scan"):
        return dicom_slices(self.voxels, self.spacing, name)


def outside_the_field(voxels):
    y, x = np.ogrid[-1 : 1 : voxels.shape[1] * 1j, -1 : 1 : voxels.shape[2] * 1j]
    return np.hypot(y, x) > 1


def store(dataset, values, bits=16):
    dataset.set_pixel_data(np.ascontiguousarray(values), "MONOCHROME2", bits, generate_instance_uid=False)


def encoding(function):
    ENCODINGS[function.__name__] = function
    return function


def per_slice(change):
    """An encoding from a function that edits one slice's dataset, given its HU and its index."""

    def write(scan, folder):
        datasets = scan.datasets(folder.name)
        for index, dataset in enumerate(datasets):
            change(dataset, scan.voxels[index], index)
        write_dicom(folder, datasets)

    ENCODINGS[change.__name__] = write
    return write


@encoding
def plain(scan, folder):
    write_dicom(folder, scan.datasets(folder.name))


@encoding
def nested_with_odd_names(scan, folder):
    deep = folder / "Müller [1]" / ".study (a b)" / "系列"
    plain(scan, deep)
    for number, file in enumerate(sorted(deep.iterdir())):
        file.rename(deep / (f".IM{number}", f"1.2.840.{number}", f"slice {number}.txt")[number % 3])


@encoding
def spread_over_two_folders(scan, folder):
    datasets = scan.datasets(folder.name)
    write_dicom(folder / "disc 1", datasets[::2]), write_dicom(folder / "disc 2", datasets[1::2])


@encoding
def no_preamble(scan, folder):
    folder.mkdir()
    for number, dataset in enumerate(scan.datasets(folder.name)):
        del dataset.file_meta
        dataset.save_as(folder / str(number), implicit_vr=True)


@encoding
def shuffled_names_and_numbers(scan, folder):
    datasets = scan.datasets(folder.name)
    for dataset in datasets:
        dataset.InstanceNumber = dataset.InstanceNumber * 7 % 11
    write_dicom(folder, random.Random(0).sample(datasets, len(datasets)))


@encoding
def copied_twice(scan, folder):
    datasets = scan.datasets(folder.name)
    write_dicom(folder, datasets + datasets)


@encoding
def copied_twice_and_renumbered(scan, folder):
    copies = scan.datasets(folder.name)
    for dataset in copies:
        dataset.InstanceNumber, dataset.SOPInstanceUID = dataset.InstanceNumber + 500, uid.generate_uid()
    write_dicom(folder, scan.datasets(folder.name) + copies)


@encoding
def partly_copied_to_another_folder(scan, folder):
    write_dicom(folder / "a", scan.datasets(folder.name)), write_dicom(folder / "b", scan.datasets(folder.name)[:9])


@encoding
def empty_and_invalid_uids(scan, folder):
    folder.mkdir()
    for number, dataset in enumerate(scan.datasets(folder.name)):
        dataset.SOPInstanceUID, dataset.preamble = "", bytes(128)
        dataset.SeriesInstanceUID, dataset.ImageType = "COVID-CT-MD-P002", ["ORIGINAL", "SECONDARY"]
        dataset.save_as(folder / f"{number}.dcm")


@per_slice
def no_instance_numbers(dataset, hu, index):
    del dataset.InstanceNumber


@per_slice
def feet_first_with_negative_spacing(dataset, hu, index):
    dataset.PatientPosition, dataset.InstanceNumber, dataset.SpacingBetweenSlices = "FFS", 999 - index, -5
    dataset.ImageOrientationPatient = [-1, 0, 0, 0, 1, 0]
    store(dataset, dataset.pixel_array[:, ::-1])


@per_slice
def prone(dataset, hu, index):
    dataset.PatientPosition, dataset.ImageOrientationPatient = "HFP", [-1, 0, 0, 0, -1, 0]
    store(dataset, dataset.pixel_array[::-1, ::-1])


@per_slice
def lying_on_one_side(dataset, hu, index):
    dataset.ImageOrientationPatient = [0, 1, 0, -1, 0, 0]
    store(dataset, dataset.pixel_array[:, ::-1].T)


@per_slice
def gantry_tilt(dataset, hu, index):
    dataset.ImageOrientationPatient = [1, 0, 0, 0, 0.9483237, -0.3173047]


@per_slice
def rounding_noise_in_the_geometry(dataset, hu, index):
    dataset.ImagePositionPatient[2] = round(dataset.ImagePositionPatient[2] + 0.002 * (index % 3), 4)
    dataset.ImageOrientationPatient = [1, 1e-6 * (index % 2), 0, 0, 1, 0]


@per_slice
def an_acquisition_number_for_each_table_step(dataset, hu, index):
    dataset.AcquisitionNumber = index // 4


@per_slice
def rescale_that_varies_by_slice(dataset, hu, index):
    dataset.RescaleSlope, dataset.RescaleIntercept = (1, 0.5, 0.25)[index % 3], -1024 - 10 * index
    store(dataset, ((hu - float(dataset.RescaleIntercept)) / float(dataset.RescaleSlope)).astype(np.uint16))


@per_slice
def no_rescale(dataset, hu, index):
    del dataset.RescaleSlope, dataset.RescaleIntercept
    store(dataset, hu)


@per_slice
def monochrome1(dataset, hu, index):
    dataset.PhotometricInterpretation = "MONOCHROME1"


@per_slice
def low_padding_declared_wrongly(dataset, hu, index):
    store(dataset, np.where(outside_the_field(hu[None]), -2000, hu + 1024).astype(np.int16))
    dataset.add_new("PixelPaddingValue", "SS", 1064)  # the value of muscle


@per_slice
def high_padding_not_declared(dataset, hu, index):
    store(dataset, np.where(outside_the_field(hu[None]), 63536, dataset.pixel_array).astype(np.uint16))


@per_slice
def implicit_vr(dataset, hu, index):
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian


@per_slice
def deflated(dataset, hu, index):
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian


def transcode(folder, syntax):
    """With GDCM, which shares no code with the decoders under test."""
    for file in folder.iterdir():
        reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
        reader.SetFileName(str(file))
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer.SetFileName(str(file)), writer.SetFile(reader.GetFile()), writer.SetImage(change.GetOutput())
        assert writer.Write()


@per_slice
def signed(dataset, hu, index):
    dataset.RescaleIntercept = 0
    store(dataset, hu)


@per_slice
def signed_13_bit(dataset, hu, index):
    dataset.RescaleIntercept = 0
    store(dataset, hu, bits=13)


def compressed(start, syntax):
    return lambda scan, folder: (start(scan, folder), transcode(folder, syntax))


for name, syntax in {
    "jpeg_lossless": "JPEGLosslessProcess14_1",
    "jpeg_ls": "JPEGLSLossless",
    "jpeg_2000": "JPEG2000Lossless",
    "rle": "RLELossless",
}.items():
    ENCODINGS[name], ENCODINGS[f"{name}_signed"] = compressed(plain, syntax), compressed(signed, syntax)
ENCODINGS["jpeg_lossless_signed_13_bit"] = compressed(signed_13_bit, "JPEGLosslessProcess14_1")


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


@encoding
def enhanced_multi_frame(scan, folder):
    slices, order = scan.datasets(folder.name), np.random.default_rng(0).permutation(len(scan.voxels)).tolist()
    frames = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=list(slices[index].ImagePositionPatient)),
            PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=-1024 - index, RescaleType="HU"),
        )[0]
        for index in order
    ]
    dataset = slices[0]
    dataset.SOPClassUID, dataset.PerFrameFunctionalGroupsSequence = uid.EnhancedCTImageStorage, frames
    dataset.SharedFunctionalGroupsSequence = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=[-1, 0, 0, 0, 1, 0]),
        PixelMeasuresSequence=item(PixelSpacing=list(dataset.PixelSpacing)),
    )
    del dataset.ImagePositionPatient, dataset.ImageOrientationPatient, dataset.PixelSpacing
    del dataset.RescaleSlope, dataset.RescaleIntercept
    store(dataset, np.stack([scan.voxels[index, :, ::-1] + 1024 + index for index in order]).astype(np.uint16))
    write_dicom(folder, [dataset])


def save_nifti(image, folder, name="scan.nii"):
    folder.mkdir(exist_ok=True)
    nibabel.save(image, folder / name)


def reoriented(codes):
    def write(scan, folder):
        image = nifti_image(*scan)
        save_nifti(image.as_reoriented(ornt_transform(io_orientation(image.affine), axcodes2ornt(codes))), folder)

    return write


for axes in itertools.permutations(("LR", "PA", "SI")):
    for codes in itertools.product(*axes):
        ENCODINGS[f"nifti_{''.join(codes)}"] = reoriented(codes)


@encoding
def nifti_gzipped_without_an_extension(scan, folder):
    save_nifti(nifti_image(*scan), folder, "scan.nii.gz")
    (folder / "scan.nii.gz").rename(folder / "volume")


@encoding
def nifti_2_with_a_skewed_affine_and_a_trailing_axis(scan, folder):
    affine = nifti_image(*scan).affine
    affine[0, 1] += 0.002
    save_nifti(nibabel.Nifti2Image(scan.voxels.T[..., None], affine), folder)


@encoding
def nifti_with_scl_slope(scan, folder):
    image = nifti_image(((scan.voxels + 1024) * 2).astype(np.uint16), scan.spacing)
    image.header.set_slope_inter(0.5, -1024)
    save_nifti(image, folder)
