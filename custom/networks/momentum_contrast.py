"""Momentum contrast (He et al. 2020), with the projection head of Chen et al. 2021."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.optim.swa_utils import get_ema_multi_avg_fn

from custom.networks.encoder import SliceEncoder


class KeyQueue(nn.Module):
    """The latest `size` keys, and the row in the data set of each one's slice."""

    keys: Tensor
    rows: Tensor
    pointer: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", normalize(torch.randn(size, width)))
        self.register_buffer("rows", torch.full([size], -1))
        self.register_buffer("pointer", torch.tensor(0))

    def push(self, keys: Tensor, rows: Tensor) -> None:
        size = len(self.keys)
        places = ((self.pointer + torch.arange(len(keys), device=keys.device)) % size)[-size:]
        self.keys[places], self.rows[places] = keys[-size:], rows[-size:]
        self.pointer.add_(len(keys)).remainder_(size)


class MomentumContrast(nn.Module):
    """The query side, `encoder` and `projection`, learns; the key side follows it slowly.

    Args:
        hidden_size: of the projection head; 0 leaves the head out.
        from_scratch: give the encoder He initialisation too.
    """

    def __init__(
        self,
        encoder: SliceEncoder,
        queue_size: int,
        hidden_size: int = 2048,
        embedding_size: int = 128,
        momentum: float = 0.999,
        from_scratch: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, self.momentum = encoder, momentum
        self.projection = nn.Sequential()
        if hidden_size:
            self.projection.extend(
                [nn.Linear(encoder.width, hidden_size), nn.ReLU(), nn.Linear(hidden_size, embedding_size)]
            )
        (self if from_scratch else self.projection).apply(_he_initialise)
        self.key_encoder, self.key_projection = copy.deepcopy(encoder), copy.deepcopy(self.projection)
        self.queue = KeyQueue(queue_size, embedding_size if hidden_size else encoder.width)

    def query_parameters(self) -> list[Tensor]:
        return _learning(self.encoder, self.projection)

    def update_key_side(self) -> None:
        """key = momentum × key + (1 - momentum) × query."""
        keys = _learning(self.key_encoder, self.key_projection)
        get_ema_multi_avg_fn(self.momentum)(keys, self.query_parameters(), None)


def _learning(*modules: nn.Module) -> list[Tensor]:
    return [parameter for module in modules for parameter in module.parameters() if parameter.requires_grad]


def _he_initialise(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d | nn.Linear):
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
