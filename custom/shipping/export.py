"""`pneumonia-ct export`: a trained model as a Model Zoo bundle, and its archive."""

import filecmp
import hashlib
import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from custom import __version__
from custom.errors import InputError
from custom.evaluation.calibration import Calibration
from custom.evaluation.pages import write_page
from custom.files import replacing, write_bytes
from custom.label.inference import STATUSES, answer_channels
from custom.networks import TrainedClassifier
from custom.networks.model_file import ModelCard, ModelFile
from custom.paths import BUNDLE_NAME
from custom.shipping.portable import write_portable_models
from custom.shipping.skeleton import editing, new_bundle

SCORES = {"macro_f1": "Macro-F1", "accuracy": "Accuracy", "auc": "AUC", "ece": "Expected calibration error"}
OWN_FOLDER = {"_target_": "custom.paths.running_bundle"}
INHERITED = ("slices", "frozen_stages", "batch_norm", "learning_rate", "head_learning_rate", "batch_size")


def export_model(checkpoint: Path, output: Path, data: str, url: str) -> tuple[Path, Path]:
    """`checkpoint`: a model.pt or its run's folder. Return the bundle and its archive."""
    model = ModelFile(checkpoint / "model.pt" if checkpoint.is_dir() else checkpoint)
    card, bundle, archive = model.classifier(), output / BUNDLE_NAME, output / f"{BUNDLE_NAME}_v{__version__}.zip"
    _check(card, archive)
    settings, metrics = (_of_its_run(model.path, name) for name in ("settings.json", "metrics.json"))
    measured = _measured(metrics)
    with new_bundle(bundle) as draft:
        (draft / "models").mkdir()
        shutil.copyfile(model.path, draft / "models" / "model.pt")
        with editing(draft / "configs" / "metadata.json") as metadata:
            _describe(metadata, card, measured)
        write_portable_models(TrainedClassifier(model), draft / "models", metadata)
        _list_large_files(draft, url)
        with editing(draft / "configs" / "train.json") as config:
            _start_from_the_model(config, card, settings)
        for path in (draft / "configs").glob("*.json"):
            with editing(path) as config:
                config |= {"bundle_root": OWN_FOLDER} if "bundle_root" in config else {}
        described = {"card": card, "calibration": Calibration.of(card), "settings": settings, "titles": SCORES}
        template = Path(__file__).with_name("templates") / "model_card.md"
        write_page(draft / "docs" / "README.md", template, data=data, measured=measured, **described)
        with replacing(archive) as stream, zipfile.ZipFile(stream, "w", strict_timestamps=False) as packed:
            for file in sorted(draft.rglob("*")):
                packed.write(file, BUNDLE_NAME / file.relative_to(draft))
    return bundle, archive


def _check(card: ModelCard, archive: Path) -> None:
    if archive.exists():
        raise InputError(f"{archive} exists. Choose another --output_dir.")
    if card.network["backbone"] == "pixels":
        raise InputError("densenet3d is a baseline for comparisons, and cannot be exported. Train another method.")
    for name in card.classes:
        if re.match("[$@%]", name) or name.lower() in ("background", *STATUSES):
            raise InputError(f"MONAI or MONAI Label would misread the class name {name!r}. Rename it and train again.")


def _of_its_run(model: Path, name: str) -> dict[str, Any]:
    """A file of the run that made exactly this model: beside it, or where the bundle's own model was trained."""
    for run in (model.parent, *sorted(model.parent.parent.glob("runs/*"))):
        if (run / name).is_file() and (run / "model.pt").is_file() and filecmp.cmp(model, run / "model.pt", False):
            return json.loads((run / name).read_bytes())
    return {}


def _measured(metrics: dict[str, Any]) -> dict[str, Any]:
    """The scores that describe the model, and `how` they were measured."""
    if "shots" in metrics:
        shots = max(metrics["shots"], key=int)
        return metrics["shots"][shots] | {"how": f"Cross-validated by patient at {shots} shots, before calibration"}
    if "after" in metrics:
        return metrics["after"] | {"how": "Leaving out one patient at a time, before calibration"}
    return metrics and metrics | {"how": "On the test split"}


def _list_large_files(bundle: Path, url: str) -> None:
    """JSON is valid YAML."""
    lines = ["large_files:\n"]
    for file in sorted((bundle / "models").iterdir()):
        entry = {"path": f"models/{file.name}", "url": url and f"{url.rstrip('/')}/{file.name}"}
        entry |= {"hash_val": hashlib.sha256(file.read_bytes()).hexdigest(), "hash_type": "sha256"}
        lines.append(f"  - {json.dumps(entry)}\n")
    write_bytes(bundle / "large_files.yml", "".join(lines).encode())


def _describe(metadata: dict[str, Any], card: ModelCard, measured: dict[str, Any]) -> None:
    metadata["task"] = f"Classify chest CT {card.takes} as one of: {', '.join(card.classes)}"
    metadata["description"] = "A chest CT classifier. docs/README.md gives its data, results and limits."
    metadata["description"] += " It was trained on phantoms, and says nothing about real scans." * card.phantom
    metadata["eval_metrics"] = {name: measured[name] for name in SCORES if measured.get(name) is not None}
    formats, size = metadata["network_data_format"], card.preprocessing["size"]
    formats["inputs"]["image"]["spatial_shape"] = ["*", size, size]

    def output(names: list[str], **differences: Any) -> dict[str, Any]:
        channels = {"num_channels": len(names), "channel_def": dict(enumerate(names))}
        return formats["outputs"]["pred"] | channels | differences

    # MONAI Label names its scores after the first output.
    answer = output(answer_channels(card), format="probabilities and flags, after postprocessing", value_range=[0, 1])
    formats["outputs"] = {"answer": answer, "pred": output(card.classes)}


def _start_from_the_model(config: dict[str, Any], card: ModelCard, settings: dict[str, Any]) -> None:
    """Training goes on from the model's encoder, and makes a network of the same shape."""
    shape, drawn, path = card.network, card.preprocessing, "$str(@bundle_root) + '/models/model.pt'"
    preset = {"base": settings["preset"] if settings.get("preset") in config["presets"] else "small"}
    if "pooling" in settings:  # the run was one of train.json
        preset |= {name: settings[name] for name in INHERITED}
        config |= {name: shape[name] for name in ("hidden_size", "top_slices")}
    preset |= {"image_size": drawn["size"], "scored_slices": drawn["slices"], "pooling": shape.get("pooling", "mean")}
    config["presets"]["exported"] = preset
    config |= {"preset": "exported", "encoder": path, "window": drawn["window"], "lungs_only": drawn["lungs_only"]}
    config |= {"normal_class": card.normal_class, "target_sensitivity": Calibration.of(card).target_sensitivity}
    config["labelled"]["classes"] = card.classes
    # monai.bundle.load takes network_def from this file, and silently skips the weights that do not fit it.
    config["new_network"], config["network"] = config["network_def"], "$@new_network.to(@compute.device)"
    stored = {"_target_": "custom.networks.model_file.ModelFile", "path": path}
    config["network_def"] = {"_target_": "custom.networks.TrainedClassifier", "model": stored}
