import os
import shutil
import site
import subprocess
import sys

import pytest

from custom.cli import init
from custom.errors import InputError
from tests.support import ROOT


def files_in(folder):
    found = (file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(folder): file.read_bytes() for file in found}


def test_init_from_the_wheel_writes_the_whole_bundle(tmp_path):
    clone, installed, bundle = tmp_path / "clone", tmp_path / "installed", tmp_path / "new bundle"
    left_out = shutil.ignore_patterns(".*", "runs", "models", "build", "tests", "*.egg-info")
    shutil.copytree(ROOT, clone, symlinks=True, ignore=left_out)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", installed, clone], check=True)
    path = os.pathsep.join([str(installed), *site.getsitepackages()])
    command = [sys.executable, "-S", installed / "bin/pneumonia-ct", "init", bundle]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    assert files_in(bundle / "custom") == files_in(ROOT / "custom")
    assert files_in(bundle / "configs").keys() == files_in(ROOT / "bundle/configs").keys()
    assert (bundle / "LICENSE").is_file() and (bundle / "docs/README.md").is_file()
    needed = {line.split(">=")[0] for line in (ROOT / "requirements.txt").read_text().splitlines()}
    listed = {line.split("==")[0] for line in (bundle / "requirements.txt").read_text().split()}
    assert listed == needed


def test_init_never_writes_into_a_folder_that_is_in_use(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        init(str(tmp_path))
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
