"""A scan's most telling slices, with Grad-CAM heat maps."""

import io
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from custom.data.preprocessing import Prepared
from custom.networks import ScanClassifier
from custom.networks.model_file import ModelCard

SHOWN_SLICES = 3
SIDE = 160
HEAT_COLOUR = (255, 60, 0)


@dataclass
class Evidence:
    """`slices` (WebP) and `heat` (PNG, to stretch over them) each hold the chosen slices side by side."""

    caption: str
    slices: bytes
    heat: bytes


def slice_margins(network: ScanClassifier, features: Tensor, label: int) -> Tensor:
    """The log odds of a class when each slice is scored alone, [S]."""
    logits = network.head(features, torch.ones(len(features), dtype=torch.long))
    others = torch.cat([logits[:, :label], logits[:, label + 1 :]], dim=1)
    return logits[:, label] - others.logsumexp(dim=1)


def grad_cam(network: ScanClassifier, maps: Tensor, label: int) -> Tensor:
    """From the encoder's last feature maps [S, D, h, w] to [S, h, w]. Only the heads need a backward pass."""
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):  # cuDNN's LSTM has no backward in eval
        maps = maps.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(slice_margins(network, network.encoder.pool(maps), label).sum(), maps)
    return (slopes.mean(dim=(2, 3), keepdim=True) * maps.detach()).sum(dim=1)


def class_to_explain(probabilities: list[float], card: ModelCard) -> int:
    """The likeliest disease: for a scan called normal, a reader wants its most suspicious slices."""
    diseases = [index for index, name in enumerate(card.classes) if name != card.normal_class]
    return max(diseases, key=probabilities.__getitem__)


def draw_evidence(prepared: Prepared, rows: list[int], cams: Tensor, margins: Tensor, label: str) -> Evidence:
    heat = (cams - cams.mean(dim=(1, 2), keepdim=True)).relu()
    # A slice that does not look like the class stays cool, whichever part of it comes closest.
    heat = heat / heat.amax(dim=(1, 2), keepdim=True).clamp_min(1e-12) * margins.sigmoid()[:, None, None]
    fine = torch.nn.functional.interpolate(heat[:, None], size=16, mode="bilinear")[:, 0].cpu().numpy()
    overlay = Image.new("RGB", (16 * len(rows), 16), HEAT_COLOUR)
    overlay.putalpha(Image.fromarray((np.hstack(list(fine)) * 15).round().astype(np.uint8) * 11))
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
