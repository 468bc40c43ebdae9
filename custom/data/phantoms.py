"""Generated chest volumes, with lesions that differ by class. They are test objects, not simulations of disease."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

CLASSES = ("covid", "normal", "pneumonia")
FIELD_MM, LENGTH_MM = 360.0, 320.0


class Phantom(NamedTuple):
    """int16 HU [slices, rows, columns], in the orientation of `Volume`; `spacing` in mm along those axes."""

    voxels: np.ndarray
    lungs: np.ndarray
    lesions: np.ndarray
    spacing: tuple[float, float, float]


def chest_phantom(label: str, generator: np.random.Generator, slices: int = 24, size: int = 96) -> Phantom:
    """`covid`: hazy patches at the edges of both lungs. `pneumonia`: one dense mass. `normal`: neither."""
    z, y, x = (
        axis.astype(np.float32) for axis in np.ogrid[-1 : 1 : slices * 1j, -1 : 1 : size * 1j, -1 : 1 : size * 1j]
    )
    x = (x - np.float32(generator.uniform(-0.04, 0.04))) / np.float32(generator.uniform(0.8, 0.92))
    y = (y - np.float32(generator.uniform(-0.06, 0.06))) / np.float32(generator.uniform(0.58, 0.68))

    def ball(centre: tuple[float, float, float], radii: tuple[float, float, float]) -> np.ndarray:
        return (
            np.hypot((z - centre[0]) / radii[0], np.hypot((y - centre[1]) / radii[1], (x - centre[2]) / radii[2])) < 1
        )

    girth, upright = np.hypot(x, y), np.inf
    heart = ball((0.25, -0.3, 0.15), (0.4, 0.36, 0.3))
    lungs = (ball((0, 0, -0.43), (0.82, 0.68, 0.35)) | ball((0, 0, 0.43), (0.82, 0.68, 0.35))) & ~heart & (girth < 0.8)
    ribs = (np.abs(girth - 0.86) < 0.03) & (np.sin(12 * np.arctan2(y, np.abs(x)) + 14 * z) > 0.2)
    voxels = np.full((slices, size, size), -1000, np.float32)
    for region, density in (
        (girth < 1, -80),
        (girth < 0.92, 40),
        (lungs, generator.uniform(-880, -820)),
        (ribs | ball((0, 0.66, 0), (upright, 0.16, 0.11)) | ball((-0.2, -0.86, 0), (0.7, 0.05, 0.09)), 600),
        (ball((0, -0.05, 0), (upright, 0.08, 0.055)) & (z < -0.25), -1000),
    ):
        voxels[np.broadcast_to(region, voxels.shape)] = density
    texture = ndimage.gaussian_filter(
        generator.standard_normal(voxels.shape, np.float32), (0.5, size / 128, size / 128)
    )
    voxels[lungs & (texture > 2.1 * texture.std())] = -300  # vessels

    lesions = np.zeros_like(lungs)
    if label == "covid":
        for side, height in zip((-1, 1) * 3, np.linspace(-0.45, 0.45, 6).tolist(), strict=True):
            centre = (height, generator.uniform(-0.1, 0.45), side * generator.uniform(0.55, 0.68))
            lesions |= lungs & ball(centre, (0.35, generator.uniform(0.22, 0.32), 0.18))
        voxels[lesions] = np.maximum(voxels[lesions], generator.uniform(-560, -480))
    elif label == "pneumonia":
        centre = (generator.uniform(-0.1, 0.25), generator.uniform(0.1, 0.3), float(generator.choice([-0.42, 0.42])))
        lesions = lungs & ball(centre, (0.55, generator.uniform(0.26, 0.34), 0.22))
        voxels[lesions] = 20
    voxels += generator.standard_normal(voxels.shape, np.float32) * 12
    spacing = LENGTH_MM / slices, FIELD_MM / size, FIELD_MM / size
    return Phantom(voxels.clip(-1024).astype(np.int16), lungs, lesions, spacing)
