import pytest
import torch

from custom.networks.few_shot_heads import PrototypeHead
from custom.networks.scan_head import ScanHead

HEALTHY, FIRST, SECOND = torch.tensor([[1.0, -1, 0, 0], [-1, 1, 1, -1], [-1, 1, -1, 1]])


def head(top_slices):
    made = ScanHead(4, 3, "mean", 0, dropout=0, normal=1, top_slices=top_slices)
    made.finder.weight.data, made.finder.bias.data = torch.tensor([[-3.0, 3, 0, 0]]), torch.zeros(1)
    made.linear.weight.data, made.linear.bias.data = torch.tensor([[9.0, 0, 1, -1], [0, 0, -1, 1]]), torch.zeros(2)
    return made


def scan(diseased, healthy):
    return torch.stack([diseased] * 2 + [HEALTHY] * healthy), torch.tensor([2 + healthy])


@pytest.mark.parametrize(("diseased", "label"), [(SECOND, 2), (HEALTHY, 1)])
def test_healthy_slices_change_neither_the_answer_nor_its_probability(diseased, label):
    alone, diluted = (head(2)(*scan(diseased, healthy)).softmax(dim=1) for healthy in (0, 90))
    assert alone.argmax() == label
    torch.testing.assert_close(alone, diluted, atol=1e-3, rtol=0)


def test_the_normal_logit_is_minus_the_mean_of_the_highest_slice_scores():
    torch.manual_seed(0)
    features, lengths = torch.randn(9, 4), torch.tensor([1, 6, 2])
    scores = head(3).finder(torch.nn.functional.layer_norm(features, [4]))[:, 0].split([1, 6, 2])
    expected = torch.stack([own.sort(descending=True).values[:3].mean() for own in scores])
    torch.testing.assert_close(head(3)(features, lengths).softmax(dim=1)[:, 1], torch.sigmoid(-expected))


def test_prototypes_find_three_diseased_slices_that_the_mean_loses():
    torch.manual_seed(0)

    def made(diseased, healthy):
        return torch.cat([4 * FIRST.expand(diseased, 4), 4 * HEALTHY.expand(healthy, 4)]) + torch.randn(30, 4) / 4

    support, labels = [made(15 * (row % 2), 30 - 15 * (row % 2)) for row in range(10)], torch.arange(10) % 2
    answers = {}
    for top_slices in (0, 3):
        fitted = PrototypeHead(4, 2, top_slices)
        fitted.find_lesion_direction(support, labels == 1)
        fitted.fit(fitted.pooled(torch.cat(support), torch.full([10], 30)), labels)
        answers[top_slices] = (
            fitted(torch.cat([made(3, 27), made(0, 30)]), torch.tensor([30, 30])).argmax(dim=1).tolist()
        )
    assert answers == {0: [0, 0], 3: [1, 0]}
