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


def test_with_batch_statistics_chunked_passes_agree_and_store_nothing():
    torch.manual_seed(0)
    encoder = SliceEncoder("test_resnet", pretrained=False, batch_norm="batch").double().train()
    compute, slices = Compute("cpu", False, chunk_size=4), torch.randint(256, (10, 1, 64, 64), dtype=torch.uint8)
    stored = [buffer.clone() for buffer in encoder.buffers()]
    direction = {name: torch.randn_like(value) for name, value in snapshot(encoder).items()}
    compute.encode(encoder, slices).sum().backward()
    backward = sum((value.grad * direction[name]).sum() for name, value in encoder.named_parameters())
    torch.testing.assert_close(compute.record(encoder, slices).tangent(direction).sum(), backward)
    assert all(map(torch.equal, stored, encoder.buffers(), strict=True))

    with encoder.measuring_statistics():
        measured = encoder(slices.double() / 255)
    assert (encoder.eval()(slices.double() / 255) - measured).norm() < 0.1 * measured.norm()


@pytest.mark.parametrize("backbone", ["resnet18", "densenet121"])
def test_the_bfloat16_tangent_follows_the_float32_one(backbone):
    torch.manual_seed(0)
    encoder, compute = SliceEncoder(backbone, pretrained=False), Compute("cpu", False)
    point, slices = snapshot(encoder), torch.randint(256, (2, 1, 32, 32), dtype=torch.uint8)
    direction = {name: torch.randn_like(value) for name, value in point.items()}
    exact = compute.record(encoder, slices).tangent(direction)
    compute.bfloat16 = True
    rounded = compute.record(encoder, slices).tangent(direction)
    assert 0 < (rounded - exact).norm() < 0.2 * exact.norm()
