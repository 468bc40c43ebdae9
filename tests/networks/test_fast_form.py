import pytest
import torch

from custom.networks import SliceEncoder
from custom.networks.fast_form import FastEncoder


@pytest.mark.parametrize("backbone", ["resnet18", "densenet121", "efficientnet_b0"])
def test_the_fast_form_gives_the_encoders_features(backbone):
    torch.manual_seed(0)
    encoder, slices = SliceEncoder(backbone, pretrained=False), torch.randint(256, (2, 1, 64, 64), dtype=torch.uint8)
    for layer in encoder.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            (
                layer.weight.data.uniform_(0.5, 1.5),
                layer.running_mean.normal_(0, 0.1),
                layer.running_var.uniform_(0.5, 1.5),
            )
    expected = encoder(slices / 255)
    errors = [(encoder.pool(FastEncoder(encoder, half)(slices)) - expected).norm() / expected.norm() for half in (0, 1)]
    assert errors[0] < 1e-5 < errors[1] < 0.02
    assert torch.equal(encoder(slices / 255), expected)
