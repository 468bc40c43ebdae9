import pytest
import torch
from torchvision.ops import roi_align

from custom.data.views import ContrastiveViews


def edges(relation):
    torch.manual_seed(0)
    boxes = torch.stack(ContrastiveViews([relation]).boxes(500))
    low, high = boxes[:, :, 0], boxes.sum(dim=2)
    assert low.min() >= -1e-6 and high.max() <= 1 + 1e-6
    return low, high, high.amin(dim=0) - low.amax(dim=0)


def test_the_three_crop_relations_have_their_geometry():
    low, high, shared = edges("global_local")
    torch.testing.assert_close(shared, (high - low).amin(dim=0))
    first_holds_second = ((low[0] <= low[1]) & (high[0] >= high[1])).all(dim=1)
    assert 0.4 < first_holds_second.float().mean() < 0.6
    shared = edges("adjacent")[2]
    assert shared.amin(dim=1).abs().max() < 1e-6 and shared.amax(dim=1).min() >= 0.49
    low, high, shared = edges("overlapping")
    assert shared.min() > 0 and (shared < (high - low).amin(dim=0)).any(dim=1).all()


def test_each_view_is_torchvisions_crop_and_either_mirrored_or_distorted_or_neither():
    torch.manual_seed(0)
    slices, views = torch.randint(60, 120, (400, 1, 32, 32), dtype=torch.uint8), ContrastiveViews()
    boxes = views.boxes(400)[0]
    corners = torch.cat([torch.arange(400)[:, None], boxes.cumsum(dim=1).flatten(1) * 32], dim=1)
    crops, found = roi_align(slices.float(), corners, 32, sampling_ratio=1, aligned=True), views.render(slices, boxes)
    plain, mirrored = ((found - crop).abs().flatten(1).amax(dim=1) < 0.51 for crop in (crops, crops.flip(3)))
    assert [plain.float().mean(), mirrored.float().mean()] == pytest.approx([0.25, 0.25], abs=0.07)
    for view, crop in zip(found[~plain & ~mirrored], crops[~plain & ~mirrored], strict=True):
        assert torch.stack([view.flatten(), crop.flatten()]).corrcoef()[0, 1] > 0.99


def test_without_resizing_a_crop_keeps_its_scale_and_without_augmentation_nothing_changes():
    slices = torch.arange(1, 65, dtype=torch.uint8).view(1, 1, 8, 8)
    found = ContrastiveViews(resize=False, distortion=0).render(slices, torch.tensor([[[0.5, 0], [0.5, 0.5]]]))
    assert sorted(found[0, 0, 2:6, 2:6].flatten()) == sorted(slices[0, 0, :4, 4:].flatten())
    assert found.count_nonzero() == 16
    assert all(view.equal(slices) for view in ContrastiveViews(augment=False)(slices))
