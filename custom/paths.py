"""Where the bundle is, and the paths that a user gives."""

import traceback
from pathlib import Path
from typing import Any

from custom.errors import InputError

BUNDLE_NAME = "chest_ct_pneumonia_classification"  # MONAI Label tells a classifier by its name
PACKAGE = Path(__file__).resolve().parent
BUNDLE = PACKAGE / "bundle_files" if (PACKAGE / "bundle_files").is_dir() else PACKAGE.parent / "bundle"  # wheel, clone


def running_bundle() -> str:
    """The folder of the workflow that is being parsed. `monai.bundle.load` tells its config no `bundle_root`."""
    from monai.bundle import ConfigWorkflow  # slow to import

    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    workflow = next((caller for caller in callers if isinstance(caller, ConfigWorkflow)), None)
    return "." if workflow is None else str(workflow.config_root_path.absolute().parent)


def as_path(flag: str, value: Any) -> Path:
    """The command line turns a folder called 2024 into a number, and a flag with no value into True."""
    if isinstance(value, bool) or not isinstance(value, str | int | Path) or value == "":
        raise InputError(f"--{flag} needs a path. Put one with commas or brackets in two kinds of quotes: '\"a,b\"'.")
    return Path(str(value)).expanduser().absolute()


def input_path(flag: str, value: Any, *written: Path) -> Path:
    """An existing folder or file, which none of the folders to be `written` lies in."""
    path = as_path(flag, value)
    if not path.exists():
        raise InputError(f"--{flag} {path} does not exist. Check the path.")
    for folder in written:
        if folder.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{folder} is inside --{flag}, which is never written to. Choose a folder outside it.")
    return path
