"""Keep derivatives within float16's narrow range. They are linear, so each is scaled on the way in and back after."""

from collections.abc import Callable

import torch
from torch import Tensor

Parameters = dict[str, Tensor]
GRADIENT_NORM, DIRECTION_NORM = 16.0, 1.0


def with_scaled_gradients(forward: Callable[[Parameters], Tensor], parameters: Parameters) -> Tensor:
    """As with torch's `GradScaler`, what overflows is left out. That one cannot serve gradients that are no step's."""
    copies = {name: value.clone() for name, value in parameters.items()}  # so that the hooks see this pass alone
    features = forward(copies)
    scale = features.new_ones([])
    features.register_hook(lambda slope: slope * scale.copy_(_scale_to(GRADIENT_NORM, [slope])))
    for copy in copies.values():
        copy.register_hook(lambda slope: slope.nan_to_num(0, 0, 0).div_(scale))
    return features


def with_scaled_direction(derivative: Callable[[Parameters], Tensor], direction: Parameters) -> Tensor:
    scale = _scale_to(DIRECTION_NORM, [*direction.values()])
    return derivative({name: value * scale for name, value in direction.items()}) / scale


def _scale_to(norm: float, parts: list[Tensor]) -> Tensor:
    return norm / torch.nn.utils.get_total_norm(parts).clamp_min(1e-20)
