"""What should not change a model's answer, and what should. All but the phantoms use the models of `trust`.

python -m tests.benchmarks.invariance pictures|windows|few_slices OUTPUT_DIR
python -m tests.benchmarks.invariance smallest_lesion OUTPUT_DIR MODEL
"""

from pathlib import Path

import fire
import nibabel
import numpy as np
from PIL import Image
from scipy import ndimage

from custom.data import anatomy
from custom.data.discovery import find_scans
from custom.data.phantom_sets import nifti_image
from custom.data.phantoms import chest_phantom
from tests.benchmarks.probe import probe_features
from tests.benchmarks.trust import FOLDS, probe_of
from tests.support import REAL_CT, read_rows, run_config

LUNG_WINDOWS = {"L-600-W1500": (-1350, 150), "L-600-W1200": (-1200, 0), "L-500-W1400": (-1200, 200)}
CHESTS = ("COVID-CT-MD-P002", "LIDC-IDRI-0001", "Lung_Dx-A0002")


def lungs_on_black(grey):
    lungs = anatomy.outline(grey / np.float32(255), hounsfield=False).lungs
    return grey * ndimage.binary_fill_holes(ndimage.binary_closing(lungs, iterations=4))


CHANGES = {
    "none": lambda grey: grey,
    "black level +50": lambda grey: 50 + grey * (205 / 255),
    "black level -50": lambda grey: (grey - 50) * (255 / 205),
    "gamma 0.7": lambda grey: 255 * (grey / 255) ** 0.7,
    "gamma 1.4": lambda grey: 255 * (grey / 255) ** 1.4,
    "all values +50": lambda grey: grey + 50,
    "all values -50": lambda grey: grey - 50,
    "soft kernel": lambda grey: ndimage.gaussian_filter(grey, 0.7),
    "wide field of view": lambda grey: np.pad(grey, 24, constant_values=np.percentile(grey, 5)),
    "lungs on black": lungs_on_black,
}


def read_stack(folder):
    return [np.asarray(Image.open(file).convert("L"), np.float32) for file in sorted(Path(folder).iterdir())]


def write_stack(folder, slices):
    folder.mkdir(parents=True, exist_ok=True)
    for number, grey in enumerate(slices):
        Image.fromarray(grey.round().clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png", compress_level=1)


def score(folder, model, name="scored"):
    """Rows by path, from the real command."""
    output = folder.with_name(f"{folder.name}-{name}")
    run_config("inference", dataset_dir=folder, checkpoint=model, output_dir=output, report=False)
    return {row["path"]: row for row in read_rows(output / "predictions.csv")}


def held_out(output, fold):
    return [row for row in read_rows(output / f"lists/{fold}.csv") if row["split"] == "test"]


def pictures(output_dir):
    output, answers, truth = Path(output_dir).resolve(), {name: [] for name in CHANGES}, []
    probed = {name: [] for name in CHANGES}
    for fold in range(FOLDS):
        cases, folder = held_out(output, fold), output / f"changed{fold}"
        for name, change in CHANGES.items():
            for number, case in enumerate(cases):
                if not (folder / name / str(number)).exists():
                    write_stack(folder / name / str(number), map(change, read_stack(case["path"])))
        rows, truth = score(folder, output / f"fold{fold}/model.pt"), truth + [case["label"] for case in cases]
        probe = probe_of(output, fold)
        for name in CHANGES:
            answers[name] += [rows[f"{name}/{number}"] for number in range(len(cases))]
            probed[name] += list(probe.predict([probe_features(folder / name / str(at)) for at in range(len(cases))]))
    print(f"change | of {len(truth)} scans: the probe's errors | ours | unscored | answers changed", end=" | ")
    print("to or from Normal | ok both times")
    for name, rows in answers.items():
        pairs = [pair for pair in zip(answers["none"], rows, strict=True) if pair[1]["prediction"]]
        changed = [(old, new) for old, new in pairs if old["prediction"] != new["prediction"]]
        wrong = sum(row["prediction"] != label for row, label in zip(rows, truth, strict=True))
        health = sum("Normal" in (old["prediction"], new["prediction"]) for old, new in changed)
        unnoticed = sum(old["status"] == new["status"] == "ok" for old, new in changed)
        print(
            name,
            np.not_equal(probed[name], truth).sum(),
            wrong,
            len(rows) - len(pairs),
            len(changed),
            health,
            unnoticed,
            sep=" | ",
        )


def windows(output_dir):
    output, names = Path(output_dir).resolve(), []
    for study in CHESTS:
        for number, scan in enumerate(find_scans(REAL_CT / "hospital" / study)):
            volume, folder = scan.open(), output / "exports" / f"{study}-{number}"
            names.append(folder.name)
            if not folder.exists():
                for name, window in LUNG_WINDOWS.items():
                    write_stack(
                        folder / name, (np.interp(volume.read(at), window, (0, 255)) for at in range(volume.count))
                    )
                (folder / "DICOM").mkdir()
                for index, file in enumerate(scan.files):
                    (folder / "DICOM" / str(index)).symlink_to(file)
    for fold in range(FOLDS):
        rows = score(output / "exports", output / f"fold{fold}/model.pt", f"scored{fold}")
        for name in names:
            found = [rows[f"{name}/{form}"] for form in ("DICOM", *LUNG_WINDOWS)]
            cells = [f"{row['prediction']} {float(row['p_' + row['prediction']]):.2f} {row['status']}" for row in found]
            print(fold, name, *cells, "same" if len({row["prediction"] for row in found}) == 1 else "DIFFER", sep=" | ")


def matched(slices, host):
    """With the host's grey values for air and tissue."""
    (air, tissue), (host_air, host_tissue) = (np.percentile(some, (5, 90)) for some in (slices, host))
    return [host_air + (grey - air) * (host_tissue - host_air) / (tissue - air) for grey in slices]


def few_slices(output_dir):
    """Each held-out scan gives three neighbouring slices to a held-out normal scan of another patient."""
    output, generator, found = Path(output_dir).resolve(), np.random.default_rng(0), {"diseased": [], "normal": []}
    for fold in range(FOLDS):
        cases, folder = held_out(output, fold), output / f"inserted{fold}"
        for number, donor in enumerate(cases):
            hosts = [case for case in cases if case["label"] == "Normal" and case["patient"] != donor["patient"]]
            host, given = read_stack(hosts[generator.integers(len(hosts))]["path"]), read_stack(donor["path"])
            first, middle = generator.integers(len(given) - 2), len(host) // 2
            if not (folder / str(number)).exists():
                write_stack(
                    folder / str(number), host[:middle] + matched(given, host)[first : first + 3] + host[middle:]
                )
        rows = score(folder, output / f"fold{fold}/model.pt")
        for number, donor in enumerate(cases):
            found["normal" if donor["label"] == "Normal" else "diseased"].append(rows[str(number)]["prediction"])
    for kind, answers in found.items():
        diseased = sum(answer not in ("Normal", "") for answer in answers)
        print(f"three {kind} slices in a normal scan: {diseased} of {len(answers)} are called diseased")


def smallest_lesion(output_dir, model, diameters=(0, 6, 10, 15, 20, 25, 30, 40, 60), trials=5):
    """A smooth ball of ground glass, in one of five places, in phantoms of 300 slices of about 1 mm."""
    folder = Path(output_dir).resolve() / "lesions"
    folder.mkdir(parents=True, exist_ok=True)
    for trial in range(trials):
        generator = np.random.default_rng(trial)
        phantom = chest_phantom("normal", generator, slices=300, size=192)
        centre = 100 + generator.integers(100), 100 + generator.integers(12), (58, 134)[trial % 2]
        axes = zip(np.ogrid[:300, :192, :192], centre, phantom.spacing, strict=True)
        distance = np.sqrt(sum(((places - middle) * step) ** 2 for places, middle, step in axes))
        for diameter in diameters:
            voxels = np.where(phantom.lungs & (distance < diameter / 2), phantom.voxels + 350, phantom.voxels)
            if not (path := folder / f"{diameter}-{trial}.nii").exists():
                nibabel.save(nifti_image(voxels, phantom.spacing), path)
    rows = score(folder, model)
    for diameter in diameters:
        answers = [rows[f"{diameter}-{trial}.nii"]["prediction"].casefold() for trial in range(trials)]
        print(f"{diameter} mm: {sum(answer not in ('normal', '') for answer in answers)} of {trials} called diseased")


if __name__ == "__main__":
    fire.Fire({job.__name__: job for job in (pictures, windows, few_slices, smallest_lesion)})
