"""`pneumonia-ct`: what is not a bundle workflow."""

import logging.config
from typing import Any

import fire

from custom.errors import show_errors_plainly
from custom.paths import BUNDLE, as_path, input_path


def _run(config: str, **settings: Any) -> None:
    from monai.bundle import ConfigParser, run  # slow to import, and --help does not need it

    from custom.workflows.command_line import check_known

    known = ConfigParser.load_config_file(BUNDLE / "configs" / config)
    for name in settings:
        check_known(name, known)
    run(config_file=str(BUNDLE / "configs" / config), **settings)


def demo(output_dir: str = "runs/demo", **settings: Any) -> None:
    """Train on generated phantoms, then score a folder of new ones. Other flags are settings of train.json."""
    from custom.data.phantom_sets import write_phantom_scans

    output = as_path("output_dir", output_dir)
    _run("train.json", output_dir=str(output / "training"), **settings)
    write_phantom_scans(output / "new_phantoms", patients_per_class=4, seed=2)
    _run(
        "inference.json",
        dataset_dir=str(output / "new_phantoms"),
        checkpoint=str(output / "training" / "model.pt"),
        output_dir=str(output / "scored"),
    )
    print(
        f"\nDone. These are phantom results, and say nothing about real scans.\n"
        f"  Model, test metrics and source weights: {output / 'training'}\n"
        f"  Predictions for new phantoms:           {output / 'scored' / 'report.html'}"
    )


@fire.decorators.SetParseFn(str, "checkpoint", "dataset_dir", "output_dir")
def adapt(checkpoint: str, dataset_dir: str, output_dir: str, **settings: Any) -> None:
    """Fit a model or a pre-trained encoder to a few labelled cases a class. Other flags are settings of adapt.json."""
    paths = {"checkpoint": checkpoint, "dataset_dir": dataset_dir, "output_dir": output_dir}
    _run("adapt.json", **{flag: str(as_path(flag, path)) for flag, path in paths.items()}, **settings)


@fire.decorators.SetParseFn(str, "dataset_dir", "source_dir", "output_dir")
def compare(
    dataset_dir: str,
    output_dir: str,
    methods: Any = None,
    seeds: Any = None,
    folds: int | None = None,
    sweep: Any = None,
    **settings: Any,
) -> None:
    """Train methods on the same splits, and tabulate them. Other flags are settings of train.json.

    Args:
        methods: such as nosrc,screened,cdrs. The others are tested against the first.
        seeds: each draws a split; 0,1,2,3,4 by default, or 0 with --folds.
        folds: test every patient once, in this many folds.
        sweep: values to choose among, such as '{transfer_weight: [0.01, 0.1, 1]}'.
    """
    from custom.workflows.comparing import Comparison
    from custom.workflows.settings import ComparisonSettings

    logging.config.fileConfig(BUNDLE / "configs" / "logging.conf", disable_existing_loggers=False)
    seeds = seeds if seeds is not None else [0] if folds else list(range(5))
    plan = ComparisonSettings.checked(methods=methods, seeds=seeds, folds=folds, sweep=sweep or {})
    Comparison(BUNDLE / "configs" / "train.json", output_dir, plan, {"dataset_dir": dataset_dir, **settings}).run()


@fire.decorators.SetParseFn(str, "folder", "source_dir")
def inspect(folder: str, slices: bool = False, source_dir: str | None = None) -> None:
    """List what inference would score or skip in a folder, and why. With --slices, each image is a case.

    A labelled set is also audited for duplicates and shortcuts, against --source_dir if that is given.
    """
    from custom.workflows.inspection import inspect_folder

    source = None if source_dir is None else input_path("source_dir", source_dir)
    inspect_folder(input_path("folder", folder), "slices" if slices else "volumes", source)


@fire.decorators.SetParseFn(str)
def init(folder: str) -> None:
    """Write a bundle, with its configs and a copy of the code, to a new folder."""
    from custom.shipping.skeleton import new_bundle

    with new_bundle(bundle := as_path("folder", folder)):
        pass
    print(f"The bundle is in {bundle}. Its commands are in docs/README.md there.")


@fire.decorators.SetParseFn(str)
def export(checkpoint: str, output_dir: str, data: str = "", url: str = "") -> None:
    """Write a trained model as a bundle for the Model Zoo and MONAI Label, with TorchScript and ONNX.

    Args:
        checkpoint: a run's folder, or its model.pt.
        data: a description of the training data, for the model card.
        url: where you will publish the files of models/, for large_files.yml.
    """
    from custom.shipping.export import export_model

    bundle, archive = export_model(input_path("checkpoint", checkpoint), as_path("output_dir", output_dir), data, url)
    print(f"Bundle:  {bundle}\nArchive: {archive}\nRead its model card, docs/README.md, before you share it.")


@fire.decorators.SetParseFn(str, "bundle", "studies", "host", "environment")
def label(
    bundle: str, studies: str, host: str = "127.0.0.1", port: int = 8000, environment: str = "~/.cache/pneumonia-ct"
) -> None:
    """Serve an exported bundle with MONAI Label, which is installed on first use.

    Args:
        studies: Label's datastore, a folder of NIfTI files.
        environment: the folder that holds Label's own Python environment.
    """
    from custom.label.server import serve

    serve(input_path("bundle", bundle), input_path("studies", studies), host, port, as_path("environment", environment))


def main() -> None:
    show_errors_plainly()
    fire.Fire({command.__name__: command for command in (adapt, compare, demo, export, init, inspect, label)})
