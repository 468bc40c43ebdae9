"""A scan's most telling slices, with heat maps."""

import io
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from custom.data.preprocessing import Prepared
from custom.networks import ScanClassifier

SHOWN_SLICES = 3
SIDE, HEAT_SIDE = 160, 32
NEARLY_TISSUE = 0.85  # as a share of white
HEAT_COLOUR = (255, 60, 0)


@dataclass
class Evidence:
    """`slices` (WebP) and `heat` (PNG, to stretch over them) each hold the chosen slices side by side."""

    caption: str
    slices: bytes
    heat: bytes


def slice_margins(network: ScanClassifier, features: Tensor, label: int | None) -> Tensor:
    """The log odds of a class, or with None of any disease, when each slice is scored alone, [S]."""
    if label is None:
        return -slice_margins(network, features, network.settings["normal"])
    logits = network.head(features, torch.ones(len(features), dtype=torch.long))
    others = torch.cat([logits[:, :label], logits[:, label + 1 :]], dim=1)
    return logits[:, label] - others.logsumexp(dim=1)


def grad_cam(network: ScanClassifier, maps: Tensor, label: int | None) -> Tensor:
    """From the encoder's last feature maps [S, D, h, w] to [S, h, w]. Only the heads need a backward pass."""
    for layer in network.head.children():
        if isinstance(layer, torch.nn.LSTM):
            layer.train()  # it gives the same, but cuDNN has no backward pass otherwise
    with torch.enable_grad():
        maps = maps.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(slice_margins(network, network.encoder.pool(maps), label).sum(), maps)
    return (slopes.mean(dim=(2, 3), keepdim=True) * maps.detach()).sum(dim=1)


def opacity(slices: Tensor) -> Tensor:
    """How much of uint8 `slices` [S, 1, H, W] is denser than air and not yet tissue, [S, 1, HEAT_SIDE, HEAT_SIDE]."""
    grey = slices / 255
    lung = ((1 - grey) / (1 - NEARLY_TISSUE)).clamp(max=1)
    return interpolate(grey * lung, HEAT_SIDE, mode="bilinear", antialias=True)


def heat_maps(cams: Tensor, slices: Tensor) -> Tensor:
    """[S, HEAT_SIDE, HEAT_SIDE] in [0, 1]. A cell of `cams` [S, h, w] is as wide as a lung; opacity shares it out."""
    regions = interpolate((cams - cams.amin(dim=(1, 2), keepdim=True))[:, None], HEAT_SIDE, mode="bilinear")
    heat = (opacity(slices) * regions.sqrt())[:, 0]
    return heat / heat.amax(dim=(1, 2), keepdim=True).clamp_min(1e-12)


def draw_evidence(prepared: Prepared, rows: list[int], heat: Tensor, margins: Tensor, label: str) -> Evidence:
    # A slice that does not look like the class stays cool, whichever part of it comes closest.
    shown = ((1.5 * heat - 0.5).relu() * margins.sigmoid()[:, None, None]).cpu().numpy()
    overlay = Image.new("RGB", (HEAT_SIDE * len(rows), HEAT_SIDE), HEAT_COLOUR)
    overlay.putalpha(Image.fromarray((np.hstack(list(shown)) * 7).round().astype(np.uint8) * 26))
    strip = Image.fromarray(
        np.hstack([np.asarray(Image.fromarray(prepared.pixels[row]).resize((SIDE, SIDE))) for row in rows])
    )
    numbers = ", ".join(str(prepared.indices[row] + 1) for row in rows)
    caption = f"Most like {label}: slice{'s' * (len(rows) > 1)} {numbers}"
    return Evidence(caption, _encoded(strip, "WEBP", quality=60, method=2), _encoded(overlay, "PNG"))


def _encoded(image: Image.Image, kind: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()
