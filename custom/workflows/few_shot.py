"""Cross-validate few-shot classification, fit the final model, and publish both."""

from pathlib import Path
from typing import Any

from scipy.special import softmax

from custom.engines.cross_validation import CrossValidation
from custom.evaluation.metrics import full_metrics
from custom.evaluation.pages import write_page
from custom.evaluation.plots import FEW_SHOT_METRICS, png, shots_figure
from custom.files import write_json
from custom.handlers.checkpoints import Resume
from custom.handlers.feature_maps import FeatureMaps
from custom.workflows.few_shot_data import FewShotData
from custom.workflows.few_shot_model import save_with_predictions
from custom.workflows.runs import Run


def cross_validate(engine: CrossValidation, resume: Resume, maps: FeatureMaps, data: FewShotData, run: Run) -> Path:
    """Return the path of the final model."""

    def work() -> str:
        data.write_folds(run.workspace / "split.csv")
        if not resume.finished:
            engine.run()
        tested = data.folds >= 0
        truth, patients, logits = (
            data.labels[tested],
            data.patients[tested],
            engine.logits.double().numpy()[:, :, tested],
        )
        by_shots = {
            str(shots): full_metrics(truth, softmax(draws, axis=2), patients, data.found.classes)
            | {"labels_used": used.mean().item()}
            for shots, draws, used in zip(engine.shots, logits, engine.labels_used, strict=True)
        }
        metrics = {"protocol": "strict" if engine.strict else "paper", "folds": engine.state.max_epochs}
        metrics |= {"model_labels_used": engine.fit_final_model(), **data.counts}
        typical = None if engine.strict else engine.tuner.typical(data.pool.rows)
        held_out = engine.logits[-1, 0].numpy(), engine.distances.numpy()
        save_with_predictions(engine.tuner, data, *held_out, typical, run.workspace)
        _report({**metrics, "phantom": run.phantom, "shots": by_shots}, maps.path.read_bytes(), data, run)
        return f"{metrics['folds']} folds by patient, {metrics['protocol']} protocol:\n{_table(by_shots)}"

    return run.complete(work)


def _report(metrics: dict[str, Any], maps: bytes, data: FewShotData, run: Run) -> None:
    figure, tracker = shots_figure(metrics["shots"]), run.tracker
    write_json(run.workspace / "metrics.json", metrics)
    content = {"metrics": metrics, "settings": run.settings, "titles": FEW_SHOT_METRICS, "plot": png(figure)}
    write_page(run.workspace / "report.html", "few_shot_report.html", maps=maps, audit=data.audit, **content)
    for shots, found in metrics["shots"].items():
        figures = {f"by_shots/{name}": found[name] for name in (*found["intervals"], "labels_used")}
        tracker.log_metrics(figures, step=int(shots))
    tracker.client.log_dict(tracker.run_id, metrics, "metrics.json")
    tracker.client.log_figure(tracker.run_id, figure, "shots.png")


def _table(by_shots: dict[str, dict[str, Any]]) -> str:
    lines = ["shots  accuracy (95% interval)    AUC  labels used"]
    for shots, found in by_shots.items():
        low, high = found["intervals"]["accuracy"]
        accuracy = f"{found['accuracy']:.3f} ({low:.2f} to {high:.2f})"
        lines.append(f"{shots:>5}  {accuracy:>23}  {found['auc']:.3f}  {found['labels_used']:11.0f}")
    return "\n".join(lines)
