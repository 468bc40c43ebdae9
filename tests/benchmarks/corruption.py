"""Does a spoiled source help a target of ten patients a class, and do the weights find what was spoiled?

python -m tests.benchmarks.corruption train OUTPUT_DIR [--sources a,b --methods a,b --seeds 0,1 --explore ...]
python -m tests.benchmarks.corruption table OUTPUT_DIR

`--methods` takes any method of train.json, and `--sources none` trains NoSrc, which the table needs.

Three fifths of cc-ccii-128's patients supply the training, validation and source patients, drawn anew for each seed.
The other two fifths are the test patients. `--explore` leaves those out altogether, for choosing settings.
"""

import json
from functools import cache
from pathlib import Path

import fire
import numpy as np
from PIL import Image

from custom.cli import compare
from custom.data.labels import read_labelled_set
from custom.data.preprocessing import ScanPreprocessing
from custom.evaluation.comparison import summarise, write_comparison
from custom.evaluation.metrics import area_under_roc
from custom.files import csv_bytes, write_bytes
from tests.benchmarks.spoiling import FLIPPED, JUNK
from tests.benchmarks.trust import cases_in_folds
from tests.support import COVID_CT_MAP, REAL_CT, read_rows

SOURCES = {  # where the pictures come from, what spoils them, and the share spoiled
    "peers-flipped": ("peers", [FLIPPED], 0.3),
    "peers-junk": ("peers", list(JUNK), 0.3),
    "papers-flipped": ("papers", [FLIPPED], 0.3),
    "papers-junk": ("papers", list(JUNK), 0.3),
    "only-junk": ("papers", list(JUNK), 1),
}
CHOOSING_FOLDS, SLICES_A_PATIENT = 3, 12


def roles_of(seed, explore):
    """Each case's split, "source", or None."""
    (cases, patients, folds), generator, role_of = cases_in_folds(), np.random.default_rng(seed), {}
    labels = np.array([case.label for case in cases])
    for label in sorted(set(labels)):
        free = generator.permutation(np.unique(patients[(labels == label) & (folds < CHOOSING_FOLDS)])).tolist()
        roles = ["train"] * 7 + ["validation"] * 2 if explore else ["train"] * 10 + ["validation"] * 4
        roles += ["test"] * ((len(free) - len(roles)) * 45 // 100 if explore else 0)
        for place, patient in enumerate(free):
            role_of.setdefault(patient, roles[place] if place < len(roles) else "source")
    return [role_of.get(patient, None if explore else "test") for patient in patients.tolist()]


def target_list(output, seed, explore):
    cases, patients, _ = cases_in_folds()
    rows = zip(cases, patients, roles_of(seed, explore), strict=True)
    rows = [(case.scan.path, case.label, patient, role) for case, patient, role in rows if role not in (None, "source")]
    write_bytes(
        path := output / f"lists/seed{seed}/target.csv", csv_bytes([("path", "label", "patient", "split"), *rows])
    )
    return path


@cache
def lung_slices(index):
    scan = cases_in_folds()[0][index].scan
    return [scan.files[at] for at in ScanPreprocessing(32, SLICES_A_PATIENT)(scan).indices]


def peers(seed, explore, role="source"):
    (cases, patients, _), files = cases_in_folds(), {}
    for index in np.flatnonzero(np.array(roles_of(seed, explore)) == role).tolist():
        files.setdefault((patients[index], cases[index].label), []).extend(lung_slices(index))
    return [
        (own[at], label)
        for (_, label), own in files.items()
        for at in np.unique(np.linspace(0, len(own) - 1, SLICES_A_PATIENT).round().astype(int))
    ]


def papers(explore):
    cases = read_labelled_set(REAL_CT / "covid-ct").cases
    return [(case.scan.files[0], case.label) for case in cases if not (explore and case.split == "test")]


def spoiled_list(folder, pictures, flaws, share, seed):
    if not (folder / "labels.csv").exists():
        generator, rows = np.random.default_rng([seed, 1]), []
        labels, bad = {label for _, label in pictures}, generator.permutation(len(pictures)) < share * len(pictures)
        folder.mkdir(parents=True, exist_ok=True)
        for number, (file, label) in enumerate(pictures):
            flaw = generator.choice(flaws) if bad[number] else ""
            if flaw == FLIPPED:
                label = generator.choice(sorted(labels - {label}))
            elif flaw:
                JUNK[flaw](Image.open(file).convert("RGB"), generator).save(file := folder / f"{number}.png")
            rows.append((file, label, flaw))
        write_bytes(folder / "labels.csv", csv_bytes([("path", "label", "flaw"), *rows]))
    return folder / "labels.csv"


def source_list(output, source, seed, explore):
    origin, flaws, share = SOURCES[source]
    pictures = peers(seed, explore) if origin == "peers" else papers(explore)
    return spoiled_list(output / f"lists/seed{seed}/{source}", pictures, flaws, share, seed)


def train(output_dir, sources=tuple(SOURCES), methods=None, seeds=range(5), explore=False, name="", **flags):
    """The source "none" trains without one. `name` keeps runs with other `flags` apart."""
    output = Path(output_dir).resolve()
    flags = {"preset": "small", "report": False, "cache_dir": str(output / "cache"), **flags}
    for seed in [seeds] if isinstance(seeds, int) else seeds:
        for source in sources.split(",") if isinstance(sources, str) else sources:
            given = {"dataset_dir": str(target_list(output, seed, explore)), "methods": methods or "nosrc"}
            if source != "none":
                given |= {"source_dir": str(source_list(output, source, seed, explore))}
                given |= {"methods": methods or ["screened", "pooled", "cdrs"]}
                given |= {"label_map": COVID_CT_MAP if SOURCES[source][0] == "papers" else {}}
            compare(output_dir=str(output / source / f"seed{seed}-{name}"), seeds=seed, **given, **flags)


def finished(folder):
    """The runs' folders, by method and seed."""
    found = {}
    for run in sorted(file.parent for file in folder.glob("seed*/runs/*/*/metrics.json")):
        found.setdefault(f"{run.parent.name} {run.parents[2].name.split('-', 1)[1]}".strip(), {})[run.name] = run
    return found


def detection_of(run, listed):
    """The AUROC of a run's weights for telling intact examples from spoiled ones."""
    spoiled, rows = {Path(row["path"]): row["flaw"] for row in read_rows(listed)}, read_rows(run / "source_weights.csv")
    intact = np.array([not spoiled[listed.parent / row["path"]] for row in rows])
    return area_under_roc(intact, np.array([float(row["weight"]) for row in rows])) if intact.any() else np.nan


def table(output_dir):
    output = Path(output_dir).resolve()
    for source in filter(lambda source: (output / source).exists(), SOURCES):
        alone, own = finished(output / "none"), finished(output / source)
        results = {
            method: {seed: json.loads((run / "metrics.json").read_bytes()) for seed, run in runs.items()}
            for method, runs in ({"nosrc": alone["nosrc"]} | alone | own).items()
        }
        write_comparison(output / source, results)
        f1 = {method: {seed: 100 * one["macro_f1"] for seed, one in runs.items()} for method, runs in results.items()}
        print(f"\n{source}\nmethod | seeds | macro-F1 | over nosrc | over pooled | AUROC of the weights")
        for method, scores in f1.items():
            gains = [summarise(scores, f1.get(peer)) for peer in ("nosrc", "pooled")]
            cells = [f"{gains[0].mean:.1f} ± {gains[0].sd or 0:.1f}"] + [
                f"{one.gain or 0:+.1f}" + (f" ({one.gain_low:+.1f} to {one.gain_high:+.1f})" if one.p else "")
                for one in gains
            ]
            lists = {run: output / f"lists/{seed}/{source}/labels.csv" for seed, run in own.get(method, {}).items()}
            lists = {run: listed for run, listed in lists.items() if (run / "source_weights.csv").exists()}
            found = f"{np.mean([detection_of(*pair) for pair in lists.items()]):.3f}" if lists else ""
            print(method, len(scores), *cells, found, sep=" | ")


if __name__ == "__main__":
    fire.Fire({"train": train, "table": table})
