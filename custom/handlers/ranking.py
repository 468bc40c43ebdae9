"""The paper's diagnostic of the ranking: does it bring slices of one class together?"""

from typing import Any

import torch
from ignite.engine import Events
from torch import Tensor

from custom.data.batches import CachedCases
from custom.losses import Encodings
from custom.losses.cdrs import distance_to_source
from custom.networks import SliceEncoder

RANKED, ANCHORS = 256, 64


def same_class_share(encodings: Encodings, labels: Tensor) -> float:
    """Among neighbours, when the target slices are put in order of their distance to the source."""
    ordered = labels[distance_to_source(encodings).argsort().cpu()]
    return (ordered[1:] == ordered[:-1]).float().mean().item()


class RankingLog:
    """Ranks one slice a scan, since a scan's own slices would always be neighbours. Goes before the tracker."""

    def __init__(self, encoder: SliceEncoder, target: CachedCases, source: CachedCases) -> None:
        self.encoder = encoder
        (self.slices, self.labels), (self.anchors, _) = _middle_slices(target, RANKED), _middle_slices(source, ANCHORS)

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self)

    @torch.no_grad()
    def __call__(self, engine: Any) -> None:
        compute, encoder = engine.compute, self.encoder.eval()
        of_target, of_source = (compute.encode(encoder, one.to(compute.device)) for one in (self.slices, self.anchors))
        engine.state.metrics["same_class_neighbours"] = same_class_share(Encodings(of_target, of_source), self.labels)


def _middle_slices(cases: CachedCases, most: int) -> tuple[Tensor, Tensor]:
    rows = torch.randperm(len(cases), generator=torch.Generator().manual_seed(0))[:most]
    return torch.stack([cases.middle_slice(row) for row in rows.tolist()]), cases.labels[rows]
