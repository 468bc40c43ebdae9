"""Spoil real pictures in known ways: what a source set cut from papers and web pages suffers from."""

from functools import cache

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from scipy import ndimage
from sklearn.datasets import load_sample_images

from custom.data.discovery import find_scans
from tests.support import REAL_CT

FLIPPED = "flipped label"
INKS = ("white", "black", "red", "yellow", "lime", "blue")


def drawn_over(picture, generator):
    """Two to four boxes and arrows, in one ink."""
    picture, size = picture.convert("RGB"), np.array(picture.size)
    pen, ink, width = ImageDraw.Draw(picture), INKS[generator.integers(len(INKS))], max(2, min(size) // 64)
    for _ in range(generator.integers(2, 5)):
        place = generator.uniform(0.2, 0.8, 2) * size
        if generator.random() < 0.5:
            half = generator.uniform(0.06, 0.16, 2) * size
            pen.rectangle([*place - half, *place + half], outline=ink, width=width)
        else:
            angle = generator.uniform(0, 2 * np.pi)
            tail, left, right = (
                place + reach * min(size) * np.array([np.cos(angle + turn), np.sin(angle + turn)])
                for reach, turn in ((0.2, 0), (0.07, 0.5), (0.07, -0.5))
            )
            pen.line([*place, *tail], ink, width)
            pen.polygon([*place, *left, *right], ink)
    return picture


def distorted(picture, generator):
    """Every pixel moves along a smooth random field, typically by 4 to 8% of the picture."""
    grey = np.asarray(picture.convert("L"), np.float32)
    cells, reach = generator.integers(4, 8), generator.uniform(0.04, 0.08)
    places = [
        along + ndimage.zoom(generator.normal(0, reach * side, (cells, cells)), np.divide(grey.shape, cells))
        for along, side in zip(np.indices(grey.shape), grey.shape, strict=True)
    ]
    return Image.fromarray(ndimage.map_coordinates(grey, places, order=1, mode="nearest").astype(np.uint8))


def not_a_chest(picture, generator):
    """A part of a head or abdomen slice, of a photograph, or of a chart."""
    kind = generator.integers(3)
    choices = [_chart(generator)] if kind == 0 else _other_organs() if kind == 1 else load_sample_images().images
    other = Image.fromarray(choices[generator.integers(len(choices))])
    margins = generator.uniform(0, 0.35 if kind == 2 else 0.1, 4)
    box = np.r_[margins[:2], 1 - margins[2:]] * np.tile(other.size, 2)
    return other.resize(picture.size, box=tuple(box))


JUNK = {"drawn over": drawn_over, "distorted": distorted, "not a chest": not_a_chest}


def _chart(generator):
    figure = Figure(figsize=(3, 3))
    axes = figure.subplots()
    (axes.plot, axes.bar, axes.scatter)[generator.integers(3)](range(12), generator.normal(size=12).cumsum())
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


@cache
def _other_organs():
    scans = find_scans(REAL_CT / "hospital/head-tilted")
    scans += [scan for scan in find_scans(REAL_CT / "hospital/nifti") if "abdomen" in str(scan.path)]
    slices = [volume.read(index) for volume in (scan.open() for scan in scans) for index in range(volume.count)]
    return [np.interp(pixels, (-1350, 150), (0, 255)).astype(np.uint8) for pixels in slices]
