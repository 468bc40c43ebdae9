from collections import deque

import pytest
import torch
from lightly.models.utils import update_momentum

from custom.networks import SliceEncoder
from custom.networks.momentum_contrast import KeyQueue, MomentumContrast


def test_the_queue_holds_the_latest_keys_whatever_the_batch_sizes_and_restores_from_its_state():
    queue, latest, start = KeyQueue(7, 1), deque(maxlen=7), 0
    for count in (7, 3, 5, 1, 16, 6, 4):
        rows, restored = torch.arange(start, start := start + count), KeyQueue(7, 1)
        restored.load_state_dict(queue.state_dict())
        queue = restored
        queue.push(rows[:, None].float(), rows)
        latest.extend(rows.tolist())
        assert sorted(queue.rows.tolist()) == list(latest) and queue.keys[:, 0].tolist() == queue.rows.tolist()


def test_the_momentum_update_equals_lightlys():
    ours, theirs = (MomentumContrast(SliceEncoder("test_resnet", pretrained=False), 8, momentum=0.9) for _ in range(2))
    for parameter in ours.query_parameters():
        parameter.data.add_(torch.randn_like(parameter))
    theirs.load_state_dict(ours.state_dict())
    ours.update_key_side()
    update_momentum(theirs.encoder, theirs.key_encoder, 0.9)
    update_momentum(theirs.projection, theirs.key_projection, 0.9)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("from_scratch", [True, False])
def test_he_initialisation_spares_a_pre_trained_encoder(from_scratch):
    encoder = SliceEncoder("test_resnet", pretrained=False)
    convolution = encoder.backbone.layer4[0].conv2.weight
    convolution.data.zero_()
    hidden = MomentumContrast(encoder, 8, from_scratch=from_scratch).projection[0].weight
    assert len(hidden) == 2048 and hidden.var().item() == pytest.approx(2 / encoder.width, rel=0.05)
    assert convolution.var().item() == pytest.approx(from_scratch * 2 / convolution[0].numel(), rel=0.05)
