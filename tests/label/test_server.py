"""`make test-label`: the real server, on loopback."""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

from custom.data.phantom_sets import nifti_image
from custom.data.phantoms import CLASSES, chest_phantom
from custom.networks.model_file import ModelFile
from custom.paths import BUNDLE_NAME
from tests.encodings import ENCODINGS, Truth
from tests.label.server import NO_FLAG, Server
from tests.support import REAL_CT, needs_real_ct, read_rows


@pytest.fixture(scope="module")
def server(exported, tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("label"), np.random.default_rng(9)
    (folder / "studies").mkdir()
    for name in (f"{label}{number}" for label in CLASSES for number in range(4)):
        phantom = chest_phantom(name[:-1], generator, slices=20)
        nibabel.save(nifti_image(phantom.voxels, phantom.spacing), folder / f"studies/{name}.nii.gz")
    with Server(shutil.copytree(exported, folder / "any name"), folder / "studies") as server:
        yield server


def test_only_this_machine_and_no_web_page_can_reach_it(server):
    answer = server.ask("GET", "/info/", headers={"Origin": "https://example.org"})
    assert server.listening() == ["127.0.0.1"] and "access-control-allow-origin" not in answer.headers
    assert answer.json()["models"][BUNDLE_NAME]["type"] == "classification"


def test_stored_and_uploaded_scans_get_the_answers_of_batch_inference(server, tmp_path):
    wanted = server.batch_scores(server.studies, tmp_path)
    assert server.scores("covid0") == pytest.approx(wanted["covid0.nii.gz"], abs=1e-5)
    upload = {"file": ("scan.nii.gz", (server.studies / "normal1.nii.gz").read_bytes())}
    assert server.scores(files=upload) == pytest.approx(wanted["normal1.nii.gz"], abs=1e-5)
    assert wanted["covid0.nii.gz"] != pytest.approx(wanted["normal1.nii.gz"], abs=1e-5)


def test_its_older_pydicom_reads_every_encoding_as_ours_does(server, tmp_path):
    phantom = chest_phantom("pneumonia", np.random.default_rng(0), slices=20)
    for name, write in ENCODINGS.items():
        write(Truth.of(phantom.voxels, phantom.spacing), tmp_path / "scans" / name)
    wanted = server.batch_scores(tmp_path / "scans", tmp_path / "out")
    for name in ENCODINGS:
        assert server.scores(tmp_path / "scans" / name) == pytest.approx(wanted[name], abs=1e-5), name


def test_doubt_and_refusal_outscore_every_class(server, tmp_path):
    phantom = chest_phantom("covid", np.random.default_rng(1), slices=40)
    nibabel.save(nifti_image(phantom.voxels[:18], phantom.spacing), tmp_path / "half.nii")
    nibabel.save(nifti_image((phantom.voxels > -500).astype(np.uint8), phantom.spacing), tmp_path / "mask.nii")
    (tmp_path / "cut.nii").write_bytes((tmp_path / "half.nii").read_bytes()[:9000])
    scores = server.scores(tmp_path / "half.nii")
    assert max(scores, key=scores.get) == "review" and sum(map(scores.get, CLASSES)) == pytest.approx(1, abs=1e-5)
    for name, flag in (("mask.nii", "skipped"), ("cut.nii", "failed")):
        assert server.scores(tmp_path / name) == dict.fromkeys(CLASSES, 0) | NO_FLAG | {flag: 1}


@needs_real_ct
def test_a_head_gets_no_diagnosis(server):
    assert server.scores(REAL_CT / "hospital/head-tilted") == dict.fromkeys(CLASSES, 0) | NO_FLAG | {"skipped": 1}


def test_a_checkpoint_that_does_not_fit_gives_no_diagnosis(server):
    before, good, state = server.scores("covid0"), server.model.read_bytes(), ModelFile(server.model).state
    try:
        for wrong in ({"weight": torch.ones(3)}, {name: state[name] for name in state if "finder" not in name}):
            torch.save(wrong, server.model)
            assert server.infer("covid0").status_code == 500
    finally:
        server.model.write_bytes(good)
    assert server.scores("covid0") == before


def test_the_status_of_training_with_too_few_labels_names_the_cause(server):
    server.label("covid0", json.dumps({"label": "covid"}))
    status, log = server.train(max_epochs=1)
    assert status == "ERROR" and "No scan is labelled 'normal'" in log


def test_it_trains_from_the_labels_in_its_datastore_and_then_answers_with_the_new_model(server, tmp_path):
    old, before = server.model.read_bytes(), server.scores("covid0")
    for file in server.studies.glob("*.nii.gz"):
        name = file.name.removesuffix(".nii.gz")
        server.label(name, json.dumps({"label": name[:-1].upper()}))
    status, log = server.train(max_epochs=1, run_id="")  # viewers send this empty run_id
    assert status == "DONE", log
    split = read_rows(server.model.parent.parent / "runs/train/split.csv")
    assert len(split) == 12 and all(Path(row["path"]).name.startswith(row["label"]) for row in split)
    assert [file.read_bytes() for file in server.model.parent.glob("earlier/*/model.pt")] == [old]
    after = server.scores("covid0")
    assert after == pytest.approx(
        server.batch_scores(server.studies / "covid0.nii.gz", tmp_path)["covid0.nii.gz"], abs=1e-5
    )
    assert (before["review"], after["review"]) == (0, 1)  # twelve patients cannot set thresholds
