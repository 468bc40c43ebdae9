import copy

import pytest
import torch
from torch.nn.functional import normalize

from custom.data.batches import Batch
from custom.data.views import ContrastiveViews
from custom.engines.compute import Compute
from custom.engines.contrast_trainer import ContrastTrainer, norm_groups, spread_of
from custom.losses import ContrastiveLoss
from custom.networks import SliceEncoder
from custom.networks.momentum_contrast import MomentumContrast
from tests.support import DEVICES


def trainer_and_batch(batch_norm="batch", device="cpu"):
    torch.manual_seed(0)
    network = MomentumContrast(SliceEncoder("test_resnet", False, batch_norm=batch_norm), 20, 32, momentum=0.5)
    network = network.double().to(device)
    optimizer = torch.optim.SGD(network.query_parameters(), 0.1)
    common = {"batches": [None], "compute": Compute(device, False, chunk_size=4), "max_epochs": 1, "seed": 0}
    slices, ones = torch.randint(256, (14, 1, 32, 32), dtype=torch.uint8), torch.ones(14, dtype=torch.long)
    batch = Batch(slices, ones, ones, torch.arange(14)).to(torch.device(device))
    return ContrastTrainer(network, ContrastiveViews(), ContrastiveLoss(), optimizer, None, **common), batch


@pytest.mark.parametrize("count", [5, 8, 32, 127, 256, 4096])
def test_no_query_is_normalised_with_the_same_companions_as_its_key(count):
    queries, keys = ([set(rows.tolist()) for rows in groups] for groups in norm_groups(count, 32))
    for groups in (queries, keys):
        assert sorted(row for group in groups for row in group) == list(range(count))
        assert min(map(len, groups)) >= 2 and max(map(len, groups)) <= 32
    assert all(len(ours & theirs) <= -(-len(ours) // len(keys)) for ours in queries for theirs in keys)


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_in_groups_equals_autograd_on_the_whole_batch(device):
    trainer, batch = trainer_and_batch("frozen", device)
    expected = copy.deepcopy(trainer.network)
    torch.manual_seed(1)
    first, second = (view.double() / 255 for view in trainer.views(batch.slices))
    queries = normalize(expected.projection(expected.encoder(first)))
    keys = normalize(expected.key_projection(expected.key_encoder(second))).detach()
    logits = torch.cat([(queries * keys).sum(dim=1, keepdim=True), queries @ expected.queue.keys.T], dim=1) / 0.07
    torch.nn.functional.cross_entropy(logits, torch.zeros_like(batch.labels)).backward()
    torch.manual_seed(1)
    trainer.step({"target": batch})
    stepped = [parameter - 0.1 * parameter.grad for parameter in expected.query_parameters()]
    torch.testing.assert_close(trainer.network.query_parameters(), stepped)
    torch.testing.assert_close(trainer.network.queue.keys[:14], keys)


def after_three_steps():
    trainer, batch = trainer_and_batch()
    for _ in range(3):
        trainer.step({"target": batch})
    return trainer.network.state_dict()


def run_rank(rank, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.save(after_three_steps(), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_shuffle_batch_norm_as_one_does_and_end_with_its_weights_and_queue(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), after_three_steps())


def test_the_collapse_indicator_runs_from_nought_to_one():
    assert spread_of(normalize(torch.ones(50, 8))) == pytest.approx(0, abs=1e-6)
    assert spread_of(torch.cat([torch.eye(8), -torch.eye(8)])) == pytest.approx(1)
