"""Train several methods on the same splits, choosing any swept settings without the test patients."""

import copy
import itertools
import json
import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from custom import __version__
from custom.data.labels import read_labelled_set
from custom.errors import InputError
from custom.evaluation.comparison import comparison_table, write_comparison
from custom.files import digest, write_json
from custom.handlers.tracking import Tracker
from custom.paths import as_path, input_path
from custom.workflows.command_line import check_known, choice
from custom.workflows.folders import claim, keep_earlier
from custom.workflows.settings import ComparisonSettings, MachineSettings

logger = logging.getLogger(__name__)
MOST_RUNS = 10_000
SET_BY_COMPARE = ("method", "seed", "fold", "tuning")
OF_THE_SPLIT = ("dataset_dir", "split", "calibration_share")
OF_THE_SOURCE = ("source_", "transfer", "weight_rate", "screening", "hypergradient", "ranked_slices", "label_map")
OF_THE_MACHINE = {*MachineSettings.model_fields, "device", "cache_dir"} - {"report"}
TABLES = ("comparison.csv", "comparison.html", "sweep.csv")


class Comparison:
    """`flags` are settings of `config`, given to every run."""

    def __init__(self, config: Path, output_dir: Any, plan: ComparisonSettings, flags: dict[str, Any]) -> None:
        self.config, self.output, self.plan = config, as_path("output_dir", output_dir), plan
        self.defaults = ConfigParser.load_config_file(config)
        self.flags = {"cache_dir": str(self.output / "cache"), **flags}
        usual = ["nosrc", "screened", "pooled", "cdrs"] if flags.get("source_dir") else ["nosrc"]
        self.methods = [choice("methods", name, self.defaults["methods"]) for name in plan.methods or usual]
        self._check(flags)
        self.repeats = plan.repeats()
        self._stamps: dict[Path, str] = {}
        input_path("dataset_dir", flags["dataset_dir"], self.output)

    def run(self) -> None:
        with claim(self.output):
            described = {"method": "compare", "preset": self.flags.get("preset") or "full", "seed": self.plan.seeds[0]}
            experiment = self.flags.get("experiment", self.defaults["experiment"])
            self.tracker = Tracker(self.output / "mlflow", self.output / ".mlflow_run_id", experiment, described, False)
            try:
                self._run_all()
            except BaseException as error:
                self.tracker.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
                raise
            self.tracker.end("FINISHED")

    def _run_all(self) -> None:
        results: dict[str, dict[str, Any]] = {method: {} for method in self.methods}
        trials: list[dict[str, Any]] = []
        for repeat, split in self.repeats.items():
            for method in self.methods:
                chosen = self._choose(method, repeat, trials)
                results[method][repeat] = self._train(f"runs/{method}/{repeat}", method=method, **split, **chosen)
            if len({(self.output / "runs" / name / repeat / "split.csv").read_bytes() for name in self.methods}) > 1:
                raise InputError("The runs' splits differ, so they cannot be compared. Give labels.csv a split column.")
        keep_earlier(self.output, TABLES)
        write_comparison(self.output, results, trials)
        scores = {method: found["", "f1"] for method, found in comparison_table(results).items()}
        self.tracker.log_metrics({f"macro_f1/{method}": score.mean for method, score in scores.items()}, 0)
        self.tracker.client.log_artifact(self.tracker.run_id, self.output / "comparison.csv")
        lines = "".join(f"\n  {method:14} {score.mean:.3f}" for method, score in scores.items())
        phantom = next(iter(results[self.methods[0]].values()))["phantom"]
        logger.info("%sMean macro-F1:%s\nSee %s", "Phantom results. " * phantom, lines, self.output / "comparison.html")

    def _choose(self, method: str, repeat: str, trials: list[dict[str, Any]]) -> dict[str, Any]:
        """Each repeat chooses for itself, because its validation patients are another repeat's test patients."""
        grid = self._grid(method)
        if len(grid) == 1:
            return grid[0]
        common = {"method": method, **self.repeats[repeat], "tuning": True, "report": False}
        found = [self._train(f"sweep/{method}/{repeat}-{digest(point)[:8]}", **common, **point) for point in grid]
        best = max(range(len(grid)), key=lambda at: (found[at]["macro_f1"], found[at]["auc"]))
        for at, (point, metrics) in enumerate(zip(grid, found, strict=True)):
            scores = {name: metrics[name] for name in ("macro_f1", "auc")}
            trials.append(
                {"method": method, "run": repeat, "settings": json.dumps(point), **scores, "chosen": at == best}
            )
        return grid[best]

    def _grid(self, method: str) -> list[dict[str, Any]]:
        swept = self._heeded(method, self.plan.sweep)
        return [dict(zip(swept, values, strict=True)) for values in itertools.product(*swept.values())]

    def _heeded(self, method: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        uses_source = self._entry("chosen_method", method=method)["uses_source"]
        return {name: value for name, value in settings.items() if uses_source or not name.startswith(OF_THE_SOURCE)}

    def _train(self, name: str, **own: Any) -> dict[str, Any]:
        """A finished run is kept for as long as its settings and its input files are the same."""
        folder, flags = self.output / name, self._heeded(own["method"], self.flags) | own
        decisive = {flag: value for flag, value in flags.items() if flag not in OF_THE_MACHINE}
        inputs = [self._stamp(flag, value) for flag, value in decisive.items() if flag.endswith(("_dir", "encoder"))]
        key, receipt = digest(__version__, self.defaults, decisive, inputs), folder / ".finished.json"
        if not (receipt.exists() and (folder / "metrics.json").exists() and json.loads(receipt.read_bytes()) == key):
            logger.info("Training %s", name)
            receipt.unlink(missing_ok=True)
            nested = {"tracker#folder": str(self.output / "mlflow"), "tracker#parent": self.tracker.run_id}
            workflow = ConfigWorkflow(
                str(self.config), workflow_type="train", **flags, **nested, output_dir=str(folder)
            )
            workflow.initialize()
            workflow.run()
            write_json(receipt, key)
        return json.loads((folder / "metrics.json").read_bytes())

    def _stamp(self, flag: str, value: Any) -> str:
        if value is None:
            return ""
        if (path := input_path(flag, value, self.output)) not in self._stamps:
            if flag.endswith("encoder"):
                self._stamps[path] = digest(os.stat(path).st_ctime_ns)
            else:
                cases = read_labelled_set(path).cases
                self._stamps[path] = digest([(one.scan.stamp(), one.label, one.patient, one.split) for one in cases])
        return self._stamps[path]

    def _entry(self, name: str, **own: Any) -> Any:
        parser = ConfigParser(copy.deepcopy(self.defaults))
        parser.update({**self.flags, **own})
        return parser.get_parsed_content(name)

    def _check(self, flags: Mapping[str, Any]) -> None:
        """Before anything is trained."""
        for name in (*flags, *self.plan.sweep):
            check_known(name.split("#")[0], self.defaults)
            if name in SET_BY_COMPARE:
                raise InputError(f"compare sets --{name} itself. Use --methods, --seeds and --folds.")
        for name in self.plan.sweep:
            if name in (*flags, *OF_THE_SPLIT, "output_dir"):
                raise InputError(f"--{name} cannot be swept: it has a value already, or it would change the split.")
        points = math.prod(map(len, self.plan.sweep.values()))
        if points * len(self.methods) * len(self.plan.seeds) * (self.plan.folds or 1) > MOST_RUNS:
            raise InputError(f"That is over {MOST_RUNS:,} runs. Sweep fewer values, or use fewer seeds.")
        for method in self.methods:
            for point in self._grid(method):
                self._entry("settings", method=method, **point)
