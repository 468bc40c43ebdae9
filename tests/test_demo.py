import subprocess
import sys
from pathlib import Path

from tests.support import read_rows


def test_the_demo_learns_the_phantoms_and_says_where_the_results_are(tmp_path):
    script = Path(sys.executable).with_name("pneumonia-ct")
    done = subprocess.run([script, "demo", "--device", "cpu"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "training on generated phantom scans" in done.stdout and str(tmp_path / "runs/demo/scored") in done.stdout
    rows = read_rows(tmp_path / "runs/demo/scored/predictions.csv")
    assert len(rows) == 12
    assert sum(row["prediction"] == row["path"].split("/")[0] for row in rows) >= 10
