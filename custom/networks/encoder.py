"""2D encoders from timm."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import constants as hub
from torch import Tensor, nn

from custom.errors import InputError
from custom.networks.model_file import own_model
from custom.networks.volume_head import Pixels

LONGEST_TIMEOUT = 2**31 // 1000  # seconds; beyond it, connecting with httpcore2 2.19 raises OverflowError


class SliceEncoder(nn.Module):
    """Grey slices in [0, 1], [N, 1, H, W], to features [N, width].

    No forward pass changes the stored batch-norm statistics, so every pass can be repeated exactly.

    Args:
        backbone: a timm model name.
        pretrained: start from timm's weights for that name.
        weights: a model.pt of this bundle, or a local file of timm weights, used instead of a download.
        frozen_stages: how many stages, from the input, keep their starting weights. A ResNet has five.
        batch_norm: in training, "batch" normalises by the slices at hand, which high learning rates need;
            "frozen" keeps the stored statistics, which gives a steadier hypergradient.

    Attributes:
        seen, seen_with_labels: the marks of the slices that the starting weights have learned from.
        lesion_direction: [width] along which the starting model's features rise with disease, if it knew one.
    """

    def __init__(
        self,
        backbone: str,
        pretrained: bool = True,
        weights: str | None = None,
        frozen_stages: int = 0,
        batch_norm: str = "frozen",
    ) -> None:
        super().__init__()
        start = own_model(weights)
        if start is not None and (saved := start.card.network["backbone"]).split(".")[0] != backbone.split(".")[0]:
            raise InputError(f"{weights} holds a {saved}, not a {backbone}. Set the backbone to {saved}.")
        if start is not None and backbone == "pixels":
            raise InputError(f"{weights} is a 3D DenseNet, which has no slice encoder. Start from another model.")
        self.name, self.seen = backbone, start.card.seen if start else ""
        self.seen_with_labels = self.seen if start and start.card.classes else ""
        self.lesion_direction = start.lesion_direction() if start else None
        self.backbone = _create(backbone, False, None) if start else _create(backbone, pretrained, weights)
        if start is not None:
            self.load_state_dict(start.encoder_state())
        self.backbone.to(memory_format=torch.channels_last)
        self.width = int(getattr(self.backbone, "head_hidden_size", None) or self.backbone.num_features)
        if frozen_stages:
            self._freeze(frozen_stages)
        self.batch_norm = batch_norm
        self.backbone.eval()

    def train(self, mode: bool = True) -> SliceEncoder:
        self.training = mode
        for layer in self._adaptive_norms():
            layer.training, layer.track_running_stats = mode, not mode
        return self

    @contextmanager
    def measuring_statistics(self) -> Iterator[None]:
        """The passes made inside replace the statistics that evaluation uses."""
        for layer in self._adaptive_norms():
            layer.training, layer.track_running_stats, layer.momentum = True, True, None
            layer.reset_running_stats()
        yield
        self.train(self.training)

    def forward(self, slices: Tensor) -> Tensor:
        return self.pool(self.feature_maps(slices))

    def feature_maps(self, slices: Tensor) -> Tensor:
        return self.backbone.forward_features(normalised(slices))

    def pool(self, maps: Tensor) -> Tensor:
        """The last feature maps [N, D, h, w] to features [N, width]."""
        return self.backbone.forward_head(maps)

    def texture_and_features(self, slices: Tensor) -> tuple[Tensor, Tensor]:
        """Each stage's mean and deviation by channel, [N, C], and the features."""
        texture: list[Tensor] = []

        def record(module: nn.Module, inputs: Any, maps: Tensor) -> None:
            texture.extend(torch.std_mean(maps, dim=(2, 3), correction=0))

        with ExitStack() as hooks:
            for stage in self.backbone.feature_info:
                hooks.enter_context(self.backbone.get_submodule(stage["module"]).register_forward_hook(record))
            features = self(slices)
        return torch.cat(texture, dim=1), features

    def _adaptive_norms(self) -> list[nn.BatchNorm2d]:
        layers = [layer for layer in self.modules() if isinstance(layer, nn.BatchNorm2d) and layer.weight.requires_grad]
        return layers if self.batch_norm == "batch" else []

    def first_stages(self, count: int) -> dict[str, nn.Module]:
        """The backbone's modules, by name, from the input to the end of its `count`th stage."""
        last, found = self.backbone.feature_info[count - 1]["module"], dict[str, nn.Module]()
        for name, module in self.backbone.named_modules():
            if name == last:
                return found | dict(module.named_modules(prefix=name))
            found[name] = module
        return found

    def _freeze(self, count: int) -> None:
        if count >= len(self.backbone.feature_info):
            raise InputError(
                f"{self.name} has {len(self.backbone.feature_info)} stages. Set --frozen_stages below that."
            )
        for module in self.first_stages(count).values():
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)


def normalised(slices: Tensor) -> Tensor:
    """By ImageNet's mean and deviation, over its three colours."""
    standard = (slices - 0.449) / 0.226
    if torch.jit.is_scripting():  # TorchScript cannot compile the next line
        return standard
    return standard.to(memory_format=torch.channels_last)


def _create(name: str, pretrained: bool, weights: str | None) -> Any:
    if name == "pixels":
        return Pixels()
    if not timm.is_model(name):
        raise InputError(f"timm has no model called {name!r}. Use a name such as resnet50.a1_in1k.")
    if weights is not None and not Path(str(weights)).is_file():
        raise InputError(f"The encoder weights {weights} do not exist. Correct the path, or leave it out to download.")
    local: dict[str, Any] = {"pretrained_cfg_overlay": {"file": str(weights)}} if weights else {}
    hub.HF_HUB_ETAG_TIMEOUT = min(hub.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT)
    try:
        # Asked for no classifier, timm would load non-strictly, and the wrong file would leave random weights.
        model: Any = timm.create_model(name, pretrained=pretrained or bool(weights), in_chans=1, **local)
    except Exception as error:  # the hub client and the weight loaders share no base class
        if weights:
            raise InputError(f"{weights} is neither a run's model.pt nor timm weights for {name}.") from error
        raise InputError(
            f"Could not fetch the weights of {name} ({type(error).__name__}). With no network, copy model.safetensors "
            f"from huggingface.co/timm/{name} and pass it as --encoder or --source_encoder."
        ) from error
    model.reset_classifier(0)
    return model
