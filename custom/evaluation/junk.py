"""Tell sound chest slices from junk, by what an encoder sees in them before any training."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from custom.data.augmentation import ScanAugmentation
from custom.data.batches import Batch
from custom.data.blemishes import blotches, scribbled, warped
from custom.networks import SliceEncoder

RIDGE = 3.0
# Where each sign makes junk likelier than not. The target's slices are at 0, and their spoiled copies at 1.
LIMITS = torch.tensor([0.95, 0.6, 0.65])
DOUBT = 0.05
LUNG_GREY, LEAST_LUNG = 160, 0.03


class Looks(NamedTuple):
    """Of N pictures: each stage's mean and deviation by channel, [N, C], and the last features, [N, D]."""

    texture: Tensor
    content: Tensor


@torch.no_grad()
def looks_of(encoder: SliceEncoder, slices: Tensor) -> Looks:
    device = next(encoder.parameters()).device
    parts = [encoder.texture_and_features(chunk.to(device) / 255) for chunk in slices.split(32)]
    return Looks(*(torch.cat(some).cpu() for some in zip(*parts, strict=True)))


def shows_lung(drawn: Tensor) -> bool:
    """Of uint8 lungs on white. To an encoder, a head or an abdomen looks much like a chest."""
    return bool((drawn < LUNG_GREY).float().mean() > LEAST_LUNG)


class JunkDetector:
    """Learns from target `slices`, and from copies that it draws over and warps itself."""

    def __init__(self, look: Callable[[Tensor], Looks], slices: Tensor) -> None:
        ones = torch.ones(len(slices), dtype=torch.long)
        vary = ScanAugmentation(brightness=0.3, contrast=0.4, gamma=0.6)  # outside pictures come in any window
        varied = vary(Batch(slices, ones, ones, ones)).slices
        plain, sound = look(slices), look(varied)
        self.known = normalize(torch.cat([plain.content, sound.content]))
        self.nothing = self._strangeness(look(blotches(slices[:32]))).median().clamp_min(1e-6)
        deviation, self.centre = torch.std_mean(sound.texture, dim=0, correction=0)
        self.spread = (deviation + 0.1 * deviation.mean() + 1e-6) * len(deviation) ** 0.5
        self.scales = torch.stack([self._scale(sound, look(blemish(varied))) for blemish in (scribbled, warped)], dim=1)

    def signs(self, looks: Looks) -> Tensor:
        """How drawn over, how warped and how unlike any target slice each picture is, [N, 3]."""
        return torch.column_stack([self._standard(looks) @ self.scales, self._strangeness(looks) / self.nothing])

    def chance_of_sound(self, looks: Looks) -> Tensor:
        return torch.sigmoid((LIMITS - self.signs(looks)) / DOUBT).prod(dim=1)

    def _strangeness(self, looks: Looks) -> Tensor:
        return 1 - (normalize(looks.content) @ self.known.T).amax(dim=1)

    def _standard(self, looks: Looks) -> Tensor:
        return torch.nn.functional.pad((looks.texture - self.centre) / self.spread, (0, 1), value=1)

    def _scale(self, sound: Looks, blemished: Looks) -> Tensor:
        """Ridge regression, stretched so that the two sets' means are 0 and 1."""
        both = torch.stack([self._standard(sound), self._standard(blemished)])
        rows, which = both.flatten(0, 1), torch.arange(2.0).repeat_interleave(both.shape[1])
        scale = rows.T @ torch.linalg.solve(rows @ rows.T + RIDGE * torch.eye(len(rows)), which)
        low, high = both.mean(dim=1) @ scale
        scale[-1] -= low
        return scale / (high - low).clamp_min(1e-6)
