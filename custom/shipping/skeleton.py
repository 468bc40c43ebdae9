"""Copy the bundle's configs and code into a folder of their own."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from custom.errors import InputError
from custom.files import write_bytes, write_json
from custom.paths import BUNDLE, PACKAGE

PARTS = ("configs", "docs")
CORE_VERSIONS = {"monai_version": "monai", "pytorch_version": "torch", "numpy_version": "numpy"}


@contextmanager
def new_bundle(folder: Path) -> Iterator[Path]:
    """Yield a bundle, which becomes `folder` once it is complete."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty. Choose a new folder.")
    if folder.resolve().is_relative_to(PACKAGE):
        raise InputError(f"{folder} is inside the code that would be copied. Choose another folder.")
    draft = folder.parent / f".{folder.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        shutil.copytree(PACKAGE, draft / "custom", ignore=shutil.ignore_patterns("__pycache__", "bundle_files"))
        for part in PARTS:
            shutil.copytree(BUNDLE / part, draft / part)
        shutil.copy(BUNDLE / "LICENSE", draft)
        _pin_requirements(draft)
        yield draft
        folder.mkdir(exist_ok=True)  # it may be the working directory, so it is filled and not replaced
        for entry in list(draft.iterdir()):
            entry.rename(folder / entry.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def editing(config: Path) -> Iterator[dict[str, Any]]:
    content = json.loads(config.read_bytes())
    yield content
    write_json(config, content, indent=4)


def _pin_requirements(bundle: Path) -> None:
    with editing(bundle / "configs" / "metadata.json") as metadata:
        names = metadata["required_packages_version"]
        pins = {name: version(name).split("+")[0] for name in sorted([*names, *CORE_VERSIONS.values()])}
        metadata["required_packages_version"] = {name: pins[name] for name in names}
        metadata |= {key: pins[name] for key, name in CORE_VERSIONS.items()}
    write_bytes(bundle / "requirements.txt", "".join(f"{name}=={pin}\n" for name, pin in pins.items()).encode())
