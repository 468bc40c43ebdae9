"""Batch inference, as whole processes from files to CSV. WORK holds the generated series, about 6 GB.

python -m tests.benchmarks.inference speed WORK MODEL     beside stock MONAI
python -m tests.benchmarks.inference memory WORK MODEL    peak memory at 20 and 200 scans
python -m tests.benchmarks.inference finding WORK         time to find scans among up to 100,000 files
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import fire
import nibabel
import numpy as np

from custom.data.discovery import find_scans
from custom.data.phantom_sets import dicom_slices, nifti_image, write_dicom
from tests.benchmarks.timing import whole_process
from tests.encodings import transcode
from tests.support import BUNDLE, REAL_CT, ROOT, command, read_rows

SERIES, SLICES = 20, 300
READERS = {
    "uncompressed": ["ITKReader", "PydicomReader"],
    "jpeg_lossless": ["ITKReader", "PydicomReader"],
    "nii_gz": ["NibabelReader", "ITKReader"],
}


def write_series(work):
    """Real chests, interpolated to 300 slices, each copy with its own shift and noise."""
    if (work / "complete").exists():
        return
    chests = [scan.open() for scan in find_scans(REAL_CT / "hospital") if scan.series_uid and scan.slice_count >= 30]
    (work / "nii_gz").mkdir(parents=True, exist_ok=True)
    for number in range(SERIES):
        chest, generator, name = chests[number % len(chests)], np.random.default_rng(number), f"{number:02d}"
        real = np.stack([chest.read(index) for index in range(chest.count)]).clip(-1024)
        voxels = np.empty((SLICES, 512, 512), np.int16)
        for index, at in enumerate(np.linspace(0, chest.count - 1.001, SLICES)):
            blend = real[int(at)] * np.float32(1 - at % 1) + real[int(at) + 1] * np.float32(at % 1)
            blend += generator.standard_normal(blend.shape, np.float32) * 10 * (blend > -1024)
            voxels[index] = np.roll(blend.clip(-1024), number - SERIES // 2, axis=0)
        spacing = (float(chest.depths[-1]) / (SLICES - 1), *chest.spacing)
        write_dicom(work / "uncompressed" / name, dicom_slices(voxels, spacing, name))
        compressed = shutil.copytree(work / "uncompressed" / name, work / "jpeg_lossless" / name, dirs_exist_ok=True)
        transcode(compressed, "JPEGLosslessProcess14_1")
        nibabel.save(nifti_image(voxels, spacing), work / "nii_gz" / f"{name}.nii.gz")
    (work / "complete").touch()


def timed(arguments_for, cwd):
    """Seconds, peak resident MB and CSV text of one process that writes to a new folder."""
    with tempfile.TemporaryDirectory() as output:
        return *whole_process(arguments_for(output), cwd), read_rows(f"{output}/predictions.csv")


def ours(folder, model, **flags):
    return timed(
        lambda out: command("inference", dataset_dir=folder, checkpoint=model, output_dir=out, **flags), BUNDLE
    )


def stock(folder, model, reader, workers):
    start = [sys.executable, "-m", "tests.benchmarks.stock_monai", str(folder), str(model)]
    return timed(lambda out: [*start, out, reader, str(workers)], ROOT)[0]


def linked(folder, items):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for number, item in enumerate(items):
        (folder / f"{number:03d}-{item.name}").symlink_to(item)
    return folder


def probabilities(rows):
    return np.array([[float(value) for name, value in row.items() if name.startswith("p_")] for row in rows])


def speed(work, model):
    work, model = Path(work).resolve(), Path(model).resolve()
    write_series(work)
    for kind, readers in READERS.items():
        folder = work / kind
        one, few = (linked(work / f"first_{count}", sorted(folder.iterdir())[:count]) for count in (1, 2))
        ours(folder, model, report=False)  # leaves the files in the page cache for both sides
        with_report = ours(folder, model)[0]
        setup = min(
            ((reader, workers) for reader in readers for workers in (0, 2)), key=lambda s: stock(few, model, *s)
        )
        peer, peer_one = stock(folder, model, *setup), stock(one, model, setup[0], 0)
        (mine, _, rows), mine_one = ours(folder, model, report=False), ours(one, model, report=False)[0]
        further = [(SERIES - 1) / (whole - first) for whole, first in ((mine, mine_one), (peer, peer_one))]
        print(
            f"{kind}: {SERIES} scans in {mine:.1f} s ({with_report:.1f} s with the report); "
            f"stock {setup} {peer:.1f} s; "
            f"{peer / mine:.2f}x\n  one scan from a cold start {mine_one:.1f} s; stock {peer_one:.1f} s\n"
            f"  each further scan: {further[0]:.2f} a second; stock {further[1]:.2f}; {further[0] / further[1]:.2f}x",
            flush=True,
        )
        if kind == "uncompressed":
            exact = probabilities(ours(folder, model, report=False, mixed_precision=False)[2])
            print(f"  top probabilities run from {exact.max(axis=1).min():.2f} to {exact.max():.2f}")
        print(f"  largest difference from float32: {np.abs(probabilities(rows) - exact).max():.4f}", flush=True)


def memory(work, model):
    work, model = Path(work).resolve(), Path(model).resolve()
    write_series(work)
    many = linked(work / "many", sorted((work / "nii_gz").iterdir()) * 10)  # links to DICOM would be one scan
    for folder in (work / "nii_gz", many):
        seconds, peak, rows = ours(folder, model)
        print(f"{len(rows)} scans: {peak:.0f} MB at the peak, {seconds:.0f} s", flush=True)


def finding(work):
    folder = Path(work) / "files"
    shutil.rmtree(folder, ignore_errors=True)
    write_dicom(folder / "first", dicom_slices(np.zeros((250, 8, 8), np.int16), (1, 1, 1), "patient-0000"))
    template, written = [file.read_bytes() for file in (folder / "first").iterdir()], 1
    for files in (1_000, 10_000, 100_000):
        for number in range(written, written := files // 250):
            (folder / str(number)).mkdir()
            for index, content in enumerate(template):
                (folder / str(number) / str(index)).write_bytes(
                    content.replace(b"patient-0000", b"patient-%04d" % number)
                )
        start = time.perf_counter()
        scans, seconds = find_scans(folder), time.perf_counter() - start
        assert len(scans) == written
        print(f"{files:>7} files: {seconds:.2f} s, {seconds / files * 1e6:.0f} µs a file", flush=True)


if __name__ == "__main__":
    fire.Fire({"speed": speed, "memory": memory, "finding": finding})
