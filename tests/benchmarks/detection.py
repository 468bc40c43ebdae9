"""How well the weights tell `corruption`'s intact images from its spoiled ones, beside cleanlab.

python -m tests.benchmarks.detection OUTPUT_DIR

Screening needs no training. The weights of `cdrs` are those of `corruption`'s finished runs.
"""

from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import fire
import numpy as np
import torch
from cleanlab.outlier import OutOfDistribution

from custom.data.batches import sample_slices
from custom.evaluation.junk import looks_of
from custom.evaluation.label_agreement import cleanlab_verdict
from custom.evaluation.metrics import area_under_roc
from custom.handlers.screening import Screening, looks_of_cases
from tests.benchmarks.corruption import SOURCES, finished, papers, peers, source_list, spoiled_list, target_list
from tests.support import read_rows, workflow


def screening_of(output, target, source, seed):
    flags = {"dataset_dir": target, "source_dir": source, "cache_dir": output / "cache", "seed": seed}
    parser = workflow("train", preset="small", **flags, output_dir=output / "detection" / source.parent.name).parser
    weights, network, data, view, folders = map(
        parser.get_parsed_content, ("weighting", "network", "data", "screening_view", "folders")
    )
    folders.lock.release()
    screening = Screening("agreement", weights, network.encoder.eval(), data.source, data.for_screening(view))
    screening(SimpleNamespace(seed=seed, state=SimpleNamespace(epoch=0)))
    return screening


def scores_of(screening, seed):
    """cleanlab gets the features that screening uses. Its outlier score knows the target's slices, as ours does."""
    source, target = screening.source, screening.target
    looks = looks_of_cases(screening.encoder, source, torch.arange(len(source)))
    known = looks_of(screening.encoder, sample_slices(target, range(len(target)), [seed])).content
    outliers = OutOfDistribution()
    outliers.fit(features=known.numpy(), verbose=False)
    return {
        "screened": screening.weights.values.cpu(),
        "cleanlab, label quality": cleanlab_verdict(looks.texture, source.labels)[1].numpy(),
        "cleanlab, outlier score": outliers.score(features=looks.content.numpy()),
    }


def record(found, listed, screening, scores, among=None):
    flaws = {listed.parent / row["path"]: row["flaw"] for row in read_rows(listed)}
    flaw = np.array([flaws[case.scan.path] for case in screening.source.data])
    chosen = np.ones(len(flaw), bool) if among is None else among
    for name, values in scores.items():
        found[name].append(area_under_roc(flaw[chosen] == "", np.asarray(values)[chosen]))


def main(output_dir, sources=tuple(SOURCES)[:4], seeds=range(5)):
    output = Path(output_dir).resolve()
    for source in sources.split(",") if isinstance(sources, str) else sources:
        (origin, flaws, share), runs = SOURCES[source], finished(output / source).get("cdrs", {})
        same, fresh = defaultdict(list), defaultdict(list)
        for seed in seeds:
            listed = source_list(output, source, seed, False)
            screening = screening_of(output, target_list(output, seed, False), listed, seed)
            scores = scores_of(screening, seed)
            if run := runs.get(f"seed{seed}"):
                scores["cdrs"] = [float(row["weight"]) for row in read_rows(run / "source_weights.csv")]
            record(same, listed, screening, scores)
            if origin == "papers":
                chose = set(papers(explore=True))
                rows = zip(read_rows(listed), papers(explore=False), strict=True)
                unseen = {listed.parent / row["path"] for row, picture in rows if picture not in chose}
                among = np.array([case.scan.path in unseen for case in screening.source.data])
            else:  # the test patients become the source, for a target without them
                listed = spoiled_list(
                    listed.parent.with_name(f"{source}-fresh"), peers(seed, False, "test"), flaws, share, seed
                )
                screening = screening_of(output, target_list(output / "detection", seed, True), listed, seed)
                scores, among = scores_of(screening, seed), None
            record(fresh, listed, screening, scores, among)
        for title, found in (("the runs' images", same), ("patients that chose no setting", fresh)):
            cells = [f"{name} {np.mean(values):.3f} ({len(values)} seeds)" for name, values in found.items()]
            print("AUROC", source, title, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
