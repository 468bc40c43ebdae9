"""The real server on loopback, and a client. Its environment is installed under .venv on first use."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import requests

from custom.label.server import label_environment
from custom.paths import BUNDLE_NAME
from tests.support import CONSOLE, read_rows, run_config

NO_FLAG = {"review": 0, "skipped": 0, "failed": 0}


class Server:
    def __init__(self, bundle, studies):
        self.model, self.studies, home = bundle / "models/model.pt", studies, Path(sys.prefix) / "label"
        label_environment(home)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.session = f"http://127.0.0.1:{port}", requests.Session()
        self.session.trust_env = False  # no proxy
        self.session.headers["Connection"] = "close"  # the server drops one that had an error
        self.process = subprocess.Popen([CONSOLE, "label", bundle, studies, "--port", str(port), "--environment", home])

    def __enter__(self):
        deadline = time.monotonic() + 180
        while not self.listening():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError("the server did not start")
            time.sleep(0.2)
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()

    def listening(self):
        return [one.laddr.ip for one in psutil.Process(self.process.pid).net_connections() if one.status == "LISTEN"]

    def ask(self, method, path, **options):
        return self.session.request(method, self.url + path, timeout=600, **options)

    def infer(self, image="", **options):
        return self.ask("POST", f"/infer/{BUNDLE_NAME}", params={"image": str(image), "output": "json"}, **options)

    def scores(self, image="", **options):
        return {entry["label"]: entry["score"] for entry in self.infer(image, **options).json()["prediction"]}

    def label(self, image, name):
        answer = self.ask("PUT", "/datastore/label", params={"image": image}, files={"label": ("a.json", name)})
        assert answer.ok, answer.text

    def train(self, **settings):
        self.ask("POST", f"/train/{BUNDLE_NAME}", json=settings).raise_for_status()
        while (task := self.ask("GET", "/train/").json())["status"] in ("SUBMITTED", "RUNNING"):
            time.sleep(0.3)
        return task["status"], "\n".join(task["details"])

    def batch_scores(self, folder, output):
        run_config("inference", dataset_dir=folder, checkpoint=self.model, output_dir=output, report=False)
        return {
            row["path"].split("/")[0]: {
                name[2:].lower(): float(row[name] or 0) for name in row if name.startswith("p_")
            }
            | {flag: float(row["status"] == flag) for flag in NO_FLAG}
            for row in read_rows(output / "predictions.csv")
        }
