import pytest
import torch

from custom.losses import CDRSLoss, Encodings


def on_a_line(*positions):
    return Encodings(torch.tensor(positions)[:, None], torch.tensor([[0.0], [100.0]]))


def test_only_wrongly_ranked_pairs_cost():
    # Distances are 1, 2, 4 and 5, 3, 9: of three pairs, only the first is swapped, at a cost of 1 x 2.
    assert CDRSLoss()(on_a_line(1.0, 98.0, 4.0), on_a_line(5.0, 3.0, 91.0)).item() == pytest.approx(2 / 3)
    assert CDRSLoss()(on_a_line(1.0, 2.0, 4.0), on_a_line(10.0, 30.0, 31.0)).item() == 0


def test_a_duplicate_image_has_a_finite_gradient():
    by_target = on_a_line(0.0, 3.0)
    by_target.target.requires_grad_()
    CDRSLoss()(on_a_line(2.0, 1.0), by_target).backward()
    assert by_target.target.grad.flatten().tolist() == pytest.approx([0, 1])
