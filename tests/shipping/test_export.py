import hashlib
import json
import shutil
import site
import subprocess
import sys
import zipfile

import numpy as np
import onnxruntime
import pytest
import torch
from monai.bundle import ConfigParser, load
from scipy.special import softmax

from custom.data.scan import Rejected
from custom.errors import InputError
from custom.networks import ScanClassifier, SliceEncoder, TrainedClassifier
from custom.networks.model_file import ModelCard, ModelFile, save_model
from custom.shipping.export import export_model
from custom.shipping.network_input import network_input
from custom.shipping.portable import write_portable_models
from custom.shipping.skeleton import editing, new_bundle
from tests.support import ROOT, logits_of, probabilities_of, read_rows, run_config

# -S leaves out the editable install's hook, so `custom` can only be the bundle's copy.
WITHOUT_OUR_PACKAGE = """
import sys
bundle, scans, *packages = sys.argv[1:]
sys.path += [bundle, *packages]
from monai.bundle import ckpt_export, create_workflow, verify_net_in_out
import custom
assert custom.__file__.startswith(bundle)
files = {"config_file": f"{bundle}/configs/inference.json", "meta_file": f"{bundle}/configs/metadata.json"}
verify_net_in_out("network_def", **files, bundle_root=bundle)
ckpt_export("network_def", "again.ts", **files, bundle_root=bundle)
workflow = create_workflow(**files, workflow_type="inference", output_dir="scored", mixed_precision=False)
assert workflow.check_properties() == []
workflow.dataset_dir = scans
workflow.initialize()
workflow.run()
workflow = create_workflow(config_file=f"{bundle}/configs/train.json", dataset_dir=f"{scans}/..", output_dir="trained")
workflow.max_epochs = 1
workflow.initialize()
assert workflow.check_properties() == []
workflow.run()
"""


def saved(path, classes="abc", size=32, **shape):
    torch.manual_seed(0)
    network = ScanClassifier(SliceEncoder("test_resnet", pretrained=False), len(classes), **shape)
    for values in network.head.state_dict().values():
        values.uniform_(0.05, 0.2)
    drawn = {"size": size, "slices": 8, "window": [-1050, -150], "lungs_only": True}
    save_model(path, network, ModelCard(list(classes), None, "volumes", False, network.settings, drawn))
    return path


@pytest.fixture(scope="module")
def elsewhere(exported, phantom_sets, tmp_path_factory):
    """A folder in which another program has used the unpacked archive."""
    folder = tmp_path_factory.mktemp("elsewhere")
    shutil.unpack_archive(*exported.parent.glob("*.zip"), folder)
    arguments = [folder / exported.name, phantom_sets["dataset_dir"] / "covid", *site.getsitepackages()]
    command = [sys.executable, "-S", "-c", WITHOUT_OUR_PACKAGE, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def test_every_form_of_the_model_gives_the_probabilities_of_batch_inference(exported, elsewhere, phantom_sets):
    session = onnxruntime.InferenceSession(exported / "models/model.onnx")
    networks = [torch.jit.load(path) for path in (exported / "models/model.ts", elsewhere / "again.ts")]
    networks += [load(exported.name, bundle_dir=exported.parent, workflow_type=kind) for kind in ("train", "inference")]
    networks.append(load(exported.name, bundle_dir=exported.parent, load_ts_module=True)[0])
    rows, depths = read_rows(elsewhere / "scored/predictions.csv"), set()
    for row in rows:
        scans = network_input(phantom_sets["dataset_dir"] / "covid" / row["path"], exported / "models/model.pt")
        outputs = [network(torch.from_numpy(scans)).detach().numpy() for network in networks]
        for logits in (*outputs, *session.run(None, {"image": scans})):
            np.testing.assert_allclose(softmax(logits[0]), probabilities_of(row), atol=1e-4)
        depths.add(scans.shape[2])
    assert (
        len(depths) > 1
        and min(probabilities_of(rows[0])) > 0.01
        and probabilities_of(rows[0]) != probabilities_of(rows[1])
    )
    assert not (exported / "runs").exists()


def test_training_in_the_export_starts_from_its_model_and_keeps_its_shape(exported, elsewhere):
    old, new = (ModelFile(folder / "model.pt") for folder in (exported / "models", elsewhere / "trained"))
    assert (new.card.network, new.card.preprocessing) == (old.card.network, old.card.preprocessing)
    before, after = (model.state["encoder.backbone.conv1.0.weight"] for model in (old, new))
    assert 0 < (after - before).norm() < 0.2 * before.norm()
    assert json.loads((elsewhere / "trained/settings.json").read_bytes())["epochs"] == 1


def test_the_export_describes_its_run(exported, tiny_run):
    metadata = json.loads((exported / "configs/metadata.json").read_bytes())
    measured, card = json.loads((tiny_run / "metrics.json").read_bytes()), (exported / "docs/README.md").read_text()
    formats = metadata["network_data_format"]
    assert formats["inputs"]["image"]["spatial_shape"] == ["*", 64, 64]
    assert formats["outputs"]["pred"]["channel_def"] == {"0": "covid", "1": "normal", "2": "pneumonia"}
    assert metadata["eval_metrics"]["auc"] == measured["auc"] and f"| AUC | {measured['auc']:.3f} |" in card
    assert "phantom results" in card and "&lt;b&gt;all" in card
    listed = ConfigParser.load_config_file(exported / "large_files.yml")["large_files"]
    digests = {
        f"models/{file.name}": hashlib.sha256(file.read_bytes()).hexdigest() for file in exported.glob("models/*")
    }
    assert {entry["path"]: entry["hash_val"] for entry in listed} == digests and len(digests) == 3


def test_the_export_holds_no_patient_and_no_path_and_leaves_no_telemetry(exported, tmp_path_factory):
    secrets = ["covid-0-0", str(tmp_path_factory.getbasetemp()), sys.prefix, str(ROOT)]
    with zipfile.ZipFile(*exported.parent.glob("*.zip")) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(exported / "models/model.ts") as archive:
        contents |= {name: archive.read(name) for name in archive.namelist()}
    assert not [
        (name, secret) for name, content in contents.items() for secret in secrets if secret.encode() in content
    ]
    assert not list(exported.parent.parent.rglob("*onnxruntime*"))


@pytest.mark.parametrize(
    "shape",
    [
        {"pooling": "lstm", "normal": 0, "top_slices": 2},
        {"few_shot_head": "prototypes", "normal": 1, "top_slices": 3},
        {"few_shot_head": "linear"},
    ],
)
def test_each_head_exports_for_any_number_of_slices(shape, tmp_path):
    model = ModelFile(saved(tmp_path / "model.pt", **shape))
    write_portable_models(TrainedClassifier(model), tmp_path, {})
    scans = torch.rand(1, 1, 33, 32, 32)
    network = model.load_into(ScanClassifier.from_settings(model.card.network))
    wanted = logits_of(network, *scans.transpose(1, 2)).log_softmax(dim=1).detach()
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": scans.numpy()})
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_the_network_loaded_from_a_bundle_that_is_no_export_gives_no_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with new_bundle(tmp_path / "plain") as draft, editing(draft / "configs/train.json") as config:
        config["pretrained"] = False
        saved(draft / "models/model.pt")
    with pytest.raises(InputError, match="load the export"):
        load("plain", bundle_dir=tmp_path)(torch.rand(1, 1, 4, 32, 32))


def test_weights_that_do_not_fit_are_refused_even_when_loaded_loosely(tmp_path):
    network = TrainedClassifier(ModelFile(saved(tmp_path / "model.pt")))
    whole = ModelFile(tmp_path / "model.pt").state
    for state, cause in [
        (ModelFile(saved(tmp_path / "other.pt", classes="abd")).state, "classes"),
        (ModelFile(saved(tmp_path / "other.pt", size=64)).state, "preprocessing"),
        (ModelFile(saved(tmp_path / "other.pt", pooling="mean")).state, "network"),
        ({name: whole[name] for name in whole if name != "card"}, "not from this bundle"),
        ({name: whole[name] for name in whole if "linear" not in name}, "Missing key"),
    ]:
        with pytest.raises((InputError, RuntimeError), match=cause):
            network.load_state_dict(state, strict=False)


def test_what_cannot_be_exported_is_refused_and_nothing_is_overwritten(exported, tiny_encoder, tmp_path):
    for checkpoint, output, cause in [
        (saved(tmp_path / "code.pt", classes=["a", "$print(1)"]), tmp_path / "out", "misread the class name"),
        (saved(tmp_path / "flag.pt", classes=["a", "Review"]), tmp_path / "out", "misread the class name"),
        (tiny_encoder, tmp_path / "out", "knows no classes"),
        (saved(tmp_path / "model.pt"), exported.parent, "exists"),
    ]:
        with pytest.raises(InputError, match=cause):
            export_model(checkpoint, output, "", "")
    assert not (tmp_path / "out").exists()


def test_a_model_is_never_given_the_scores_of_another(tiny_run, tmp_path):
    bundle, _ = export_model(saved(shutil.copytree(tiny_run, tmp_path / "run") / "other.pt"), tmp_path, "", "")
    assert json.loads((bundle / "configs/metadata.json").read_bytes())["eval_metrics"] == {}
    assert "No scores came with this model" in (bundle / "docs/README.md").read_text()


@pytest.mark.slow
def test_an_adapted_model_exports_with_its_scores(tiny_run, phantom_sets, tmp_path):
    flags = {"checkpoint": tiny_run / "model.pt", "dataset_dir": phantom_sets["dataset_dir"], "episodes": 0}
    run_config("adapt", **flags, frozen_stages=0, folds=2, output_dir=tmp_path / "run")
    bundle, _ = export_model(tmp_path / "run", tmp_path, "", "")
    accuracy = json.loads((tmp_path / "run/metrics.json").read_bytes())["after"]["accuracy"]
    assert f"| Accuracy | {accuracy:.3f} |" in (bundle / "docs/README.md").read_text()


def test_a_folder_of_several_scans_is_not_taken_for_one(exported, phantom_sets):
    with pytest.raises(Rejected, match="more than one chest scan"):
        network_input(phantom_sets["dataset_dir"] / "covid", exported / "models/model.pt")
