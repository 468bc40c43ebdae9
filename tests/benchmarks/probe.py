"""The baseline to beat on cc-ccii-128: logistic regression on frozen ImageNet ResNet-18 features."""

from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


@cache
def _encoder():
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()


@cache
@torch.no_grad()
def probe_features(folder):
    """Of every slice as it is stored, averaged over the scan."""
    mean, deviation = (torch.tensor(_encoder().pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    slices = torch.from_numpy(np.stack([np.asarray(Image.open(file).convert("L")) for file in Path(folder).iterdir()]))
    return _encoder()((slices[:, None] / 255 - mean) / deviation).mean(dim=0).numpy()


def fitted_probe(rows):
    """`rows`: each with the `path` of a folder of slices, and its `label`."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(alpha=20, max_iter=1000))
    return probe.fit([probe_features(row["path"]) for row in rows], [row["label"] for row in rows])
