import pytest
import torch

from custom.engines.compute import Compute
from custom.engines.learner import snapshot
from custom.networks import SliceEncoder


def bytes_kept_for_backward(compute, encoder, count):
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    slices = torch.zeros(count, 1, 64, 64, dtype=torch.uint8)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        compute.encode(encoder, slices)
    return sum(kept.values()) - slices.numel()


def test_chunks_bound_the_memory_kept_for_backward():
    encoder, compute = SliceEncoder("test_resnet", pretrained=False), Compute("cpu", False, chunk_size=4)
    assert bytes_kept_for_backward(compute, encoder, 64) < bytes_kept_for_backward(compute, encoder, 4)


@pytest.mark.parametrize("backbone", ["resnet18", "densenet121"])
def test_the_bfloat16_tangent_follows_the_float32_one(backbone):
    torch.manual_seed(0)
    encoder, compute = SliceEncoder(backbone, pretrained=False), Compute("cpu", False)
    point, slices = snapshot(encoder), torch.randint(256, (2, 1, 32, 32), dtype=torch.uint8)
    direction = {name: torch.randn_like(value) for name, value in point.items()}
    exact = compute.tangent(encoder, point, direction, slices)
    compute.bfloat16 = True
    rounded = compute.tangent(encoder, point, direction, slices)
    assert 0 < (rounded - exact).norm() < 0.2 * exact.norm()
