"""Each target slice's nearest source examples, as the trained encoder sees them."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from custom.data.batches import CachedCases
from custom.evaluation.plots import plain
from custom.files import csv_bytes, replacing

NEIGHBOURS, SHOWN_SCANS = 4, 8


class NearestSource:
    """`encode`: uint8 slices to features. A source volume is stood for by its middle slice."""

    def __init__(self, encode: Callable[[Tensor], Tensor], target: CachedCases, source: CachedCases) -> None:
        self.encode, self.target, self.source = encode, target, source
        batches = torch.arange(len(source)).split(32)
        self.features = torch.cat([encode(torch.stack([*map(source.middle_slice, one.tolist())])) for one in batches])

    def nearest(self, slices: Tensor) -> tuple[list[list[float]], list[list[int]]]:
        """Distances and source rows, [N, NEIGHBOURS], nearest first."""
        found = torch.cdist(self.encode(slices), self.features).topk(min(NEIGHBOURS, len(self.source)), largest=False)
        return found.values.tolist(), found.indices.tolist()

    def write(self, path: Path) -> None:
        with replacing(path) as stream:
            stream.write(csv_bytes([("path", "slice", "label", "source_path", "source_label", "distance")]))
            for row in range(len(self.target)):
                stream.write(csv_bytes(self._rows(row)))

    def figure(self) -> Figure:
        """A column for each of some scans: its middle slice, and below it the neighbours."""
        by_class = self.target.labels.argsort(stable=True)
        shown = by_class[np.unique(np.linspace(0, len(by_class) - 1, SHOWN_SCANS).astype(int)).tolist()].tolist()
        _, neighbours = self.nearest(torch.stack([*map(self.target.middle_slice, shown)]))
        figure = Figure(figsize=(1.5 * len(shown), 1.65 * (len(neighbours[0]) + 1)), layout="constrained")
        grid = figure.subplots(len(neighbours[0]) + 1, len(shown), squeeze=False)
        for column, row, near in zip(grid.T, shown, neighbours, strict=True):
            pictures = [(self.target, row, "target"), *((self.source, one, f"row {one + 1}") for one in near)]
            for axes, (cases, index, title) in zip(column, pictures, strict=True):
                axes.imshow(cases.middle_slice(index)[0].numpy(), cmap="gray", vmin=0, vmax=255)
                axes.set_title(f"{title}: {plain(cases.data[index].label)}", size=9)
                axes.set_axis_off()
        return figure

    def _rows(self, row: int) -> Iterator[tuple[object, ...]]:
        case, prepared = self.target.data[row], self.target.cache(self.target.scans[row])
        found = self.nearest(torch.from_numpy(prepared.pixels)[:, None])
        for index, distances, rows in zip(prepared.indices, *found, strict=True):
            for distance, example in zip(distances, (self.source.data[one] for one in rows), strict=True):
                yield case.name, index + 1, case.label, example.name, example.label, round(distance, 4)
