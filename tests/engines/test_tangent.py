import pytest
import torch
from torch.func import functional_call

from custom.engines.compute import trainable
from custom.engines.tangent import tangent
from custom.networks import SliceEncoder
from tests.support import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("backbone", "frozen_stages", "batch_norm"),
    [
        ("test_resnet", 0, "batch"),
        ("test_resnet", 2, "frozen"),
        ("densenet121", 4, "batch"),
        ("test_efficientnet", 2, "frozen"),
        ("mobilenetv3_small_050", 0, "batch"),
        ("test_convnext", 0, "frozen"),
        ("test_nfnet", 0, "frozen"),
    ],
)
def test_the_tangent_is_the_transpose_of_the_backward_pass(backbone, frozen_stages, batch_norm, device):
    torch.manual_seed(0)
    encoder = SliceEncoder(backbone, False, frozen_stages=frozen_stages, batch_norm=batch_norm)
    encoder.to(device, torch.float64).train()
    point = {
        name: (one + 0.1 * torch.randn_like(one)).detach().requires_grad_() for name, one in trainable(encoder).items()
    }
    features = functional_call(encoder, point, torch.rand(3, 1, 64, 64).to(device, torch.float64))
    inputs, directions = [*point.values()], [torch.randn_like(value) for value in point.values()]
    found, weights = tangent(features, inputs, directions), torch.randn_like(features)
    slopes = torch.autograd.grad(features, inputs, weights)
    expected = sum((slope * direction).sum() for slope, direction in zip(slopes, directions, strict=True))
    assert (found * weights).sum().item() == pytest.approx(expected.item(), rel=1e-9)


def test_splits_broadcasts_and_inputs_that_stay_put_match_torchs_forward_mode():
    torch.manual_seed(0)
    fixed, *inputs = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ([4, 3], [4, 6], [3]))

    def function(wide, narrow):
        left, right = wide.split(3, dim=1)
        parts = [torch.add(left, narrow, alpha=2) * right, fixed.tanh() * left, fixed + narrow, fixed]
        return torch.cat(parts, dim=-1).softmax(dim=1) * wide.mean([-1], keepdim=True)

    directions = [torch.randn_like(one) for one in inputs]
    expected = torch.autograd.functional.jvp(function, tuple(inputs), tuple(directions))[1]
    torch.testing.assert_close(tangent(function(*inputs), inputs, directions), expected)
