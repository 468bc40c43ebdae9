import torch

from custom.data.batches import SOME_DISEASE, Batch
from custom.data.painted_lesions import PaintedLesions


def batch():
    slices = torch.full((9, 1, 64, 64), 255, dtype=torch.uint8)
    slices[:, :, 16:48, 8:28] = torch.tensor([10, 10, 10, 50, 50, 255, 10, 10, 10]).view(-1, 1, 1, 1)
    return Batch(slices, torch.tensor([3, 3, 3]), torch.tensor([0, 1, 2]), torch.tensor([7, 8, 9]))


def test_patches_go_into_the_lungs_of_normal_scans_and_the_real_scans_stay_as_they_were():
    torch.manual_seed(0)
    given = batch()
    found = PaintedLesions(normal=1, share=20)(given)
    assert all(torch.equal(part[: len(old)], old) for part, old in zip(found, given, strict=True))
    assert found.lengths[3:].tolist() == [1] * 120 and set(found.rows[3:].tolist()) == {8}
    assert (found.slices[9:69] == given.slices[3]).all() and (found.labels[3:63] == 1).all()
    added = found.slices[69:].int() - given.slices[3].int()
    assert added.min() == 0 and 0.003 < (added > 20).float().mean() < 0.08
    assert (found.labels[63:] == SOME_DISEASE).float().mean() > 0.9


def test_a_slice_with_no_lung_to_paint_keeps_its_label():
    blank = batch()._replace(slices=torch.full((9, 1, 64, 64), 255, dtype=torch.uint8), labels=torch.ones(3).long())
    assert PaintedLesions(normal=1, share=1)(blank).labels.tolist() == [1] * 9
