import torch
from lightly.loss import NTXentLoss
from torch.nn.functional import normalize

from custom.losses import ContrastiveLoss
from custom.networks.momentum_contrast import KeyQueue


def test_loss_and_gradient_equal_lightlys_as_both_queues_wrap_around():
    torch.manual_seed(0)
    queue, theirs = KeyQueue(24, 16), NTXentLoss(temperature=0.07, memory_bank_size=(24, 16))
    theirs.memory_bank.bank.copy_(queue.keys)
    for step in range(8):
        queries, keys = torch.randn(8, 16, requires_grad=True), normalize(torch.randn(8, 16))
        rows = torch.arange(8) + 8 * step
        found = ContrastiveLoss(0.07)(normalize(queries), keys, queue.keys, rows[:, None] == queue.rows).mean()
        expected = theirs(queries, keys)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(torch.autograd.grad(found, queries), torch.autograd.grad(expected, queries))
        queue.push(keys, rows)


def test_an_earlier_key_of_the_same_slice_is_no_negative():
    torch.manual_seed(0)
    query, others = normalize(torch.randn(1, 16)), normalize(torch.randn(5, 16))
    own = torch.tensor([[True] + [False] * 5])
    found = ContrastiveLoss()(query, query, torch.cat([query, others]), own)
    torch.testing.assert_close(found, ContrastiveLoss()(query, query, others, own[:, 1:]))
