"""`pneumonia-ct label`: MONAI Label's stock server and app, in an environment of their own."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

from filelock import FileLock

from custom.errors import InputError
from custom.files import digest
from custom.paths import BUNDLE_NAME

# Label and pydicom-seg ask for numpy 1, which has no build for this Python. A borrowed setuptools gives no distutils.
ALONE = ["monailabel==0.8.5", "pydicom-seg==0.4.1", "setuptools"]
REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def serve(bundle: Path, studies: Path, host: str, port: int, home: Path) -> None:
    """The server takes this process's place."""
    bundle = (bundle / BUNDLE_NAME if (bundle / BUNDLE_NAME).is_dir() else bundle).resolve()
    if not (bundle / "large_files.yml").is_file() or not (bundle / "models" / "model.pt").is_file():
        raise InputError(f"{bundle} is not an exported bundle with its model. Make one with pneumonia-ct export.")
    environment, app = label_environment(home), bundle.with_name(f"{bundle.name}-label")
    shutil.copytree(environment / "monailabel" / "sample-apps" / "monaibundle", app, dirs_exist_ok=True)
    (app / "model").mkdir(exist_ok=True)
    (app / "model" / BUNDLE_NAME).unlink(missing_ok=True)
    (app / "model" / BUNDLE_NAME).symlink_to(bundle)
    python, start = environment / "bin" / "python", Path(__file__).with_name("start.py")
    command = [python, "-P", start, "start_server", "--app", app, "--studies", studies, "--host", host, "--port", port]
    # The default source would ask the Model Zoo for its list, even for a bundle that is here.
    command += ["--conf", "models", BUNDLE_NAME, "--conf", "zoo_source", "ngc", "--conf", "sam2", "false"]
    os.chdir(app)  # a `custom` in the working directory must not stand in for the bundle's
    os.execv(python, [str(word) for word in command])


def label_environment(home: Path) -> Path:
    """It has Label's older pydicom, and borrows the rest, gigabytes of torch above all, from this one."""
    if os.name != "posix":
        raise InputError("MONAI Label's environment needs Linux or macOS.")
    folder, borrowed = home / f"label-{digest(sys.prefix)[:8]}", site.getsitepackages()
    recipe = digest(
        ALONE, REQUIREMENTS.read_text(), sorted((one.name, one.version) for one in distributions(path=borrowed))
    )
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (receipt := folder / recipe).exists():
            print(f"Installing MONAI Label into {folder}", flush=True)
            venv.create(folder, clear=True, symlinks=True)
            packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
            (packages / "borrowed.pth").write_text("\n".join(borrowed))
            pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
            for wanted in (["--requirement", str(REQUIREMENTS)], ["--no-deps", "--ignore-installed", *ALONE]):
                if subprocess.run([*pip, *wanted]).returncode:
                    raise InputError("MONAI Label could not be installed. pip's message is above.")
            receipt.touch()
    return folder
