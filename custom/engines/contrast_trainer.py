"""Pre-train a slice encoder by momentum contrast."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from custom import processes
from custom.data.batches import Batch
from custom.engines.seeded_trainer import SeededTrainer
from custom.errors import InputError
from custom.losses import ContrastiveLoss
from custom.networks.momentum_contrast import MomentumContrast

logger = logging.getLogger(__name__)
COLLAPSED_SPREAD = 0.05


def norm_groups(count: int, group_size: int) -> tuple[list[Tensor], list[Tensor]]:
    """The rows that share batch-norm statistics: among the queries, and among the keys.

    If a query and its key had the same companions, their statistics would tell them from the queue's keys.
    So queries are cut into runs, and keys are dealt out in turn.
    """
    rows, groups = torch.arange(count), max(2, -(-count // group_size))
    return list(rows.tensor_split(groups)), [rows[first::groups] for first in range(groups)]


def spread_of(embeddings: Tensor) -> Tensor:
    """Root-mean-square distance of unit vectors [N, D] from their mean: 1 when spread evenly, 0 when collapsed."""
    return embeddings.var(dim=0, correction=0).sum().sqrt()


class ContrastTrainer(SeededTrainer):
    """Activations exist for one group of `compute.chunk_size` slices at a time. Processes share out the groups."""

    def __init__(
        self,
        network: MomentumContrast,
        views: Callable[[Tensor], tuple[Tensor, Tensor]],
        loss: ContrastiveLoss,
        optimizer: torch.optim.Optimizer,
        schedule: torch.optim.lr_scheduler.LRScheduler,
        **common: Any,
    ) -> None:
        self.network, self.views, self.loss, self.optimizer, self.schedule = network, views, loss, optimizer, schedule
        super().__init__(**common)

    def resumable_parts(self) -> dict[str, Any]:
        return {"network": self.network, "optimizer": self.optimizer, "schedule": self.schedule}

    def step(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        network, queue, batch = self.network.train(), self.network.queue, batches["target"]
        count, mine = len(batch.slices), slice(processes.rank(), None, processes.count())
        query_views, key_views = self.views(batch.slices)
        query_groups, key_groups = norm_groups(count, self.compute.chunk_size)
        if len(query_groups) < processes.count():
            raise InputError(
                f"A batch has {len(query_groups)} groups for {processes.count()} processes. Lower --norm_group_size."
            )

        keys, losses = queue.keys.new_zeros(count, queue.keys.shape[1]), queue.keys.new_zeros(count)
        with torch.no_grad():
            network.update_key_side()
            for rows in key_groups[mine]:
                keys[rows] = self._embed(network.key_encoder, network.key_projection, key_views[rows])
        processes.add_up([keys])

        for rows in query_groups[mine]:
            queries = self._embed(network.encoder, network.projection, query_views[rows])
            some = self.loss(queries, keys[rows], queue.keys, own=batch.rows[rows, None] == queue.rows)
            (some.sum() / count).backward()
            losses[rows] = some.detach()
        processes.add_up([losses, *(part.grad for part in network.query_parameters() if part.grad is not None)])
        self.optimizer.step()
        self.optimizer.zero_grad()
        queue.push(keys, batch.rows)
        return {"loss/contrastive": losses.mean(), "embedding_spread": spread_of(keys)}

    def _embed(self, encoder: nn.Module, projection: nn.Module, views: Tensor) -> Tensor:
        return normalize(projection(self.compute.encode(encoder, views)))

    def _finish_epoch(self) -> None:
        super()._finish_epoch()
        self.state.metrics["learning_rate"] = self.optimizer.param_groups[0]["lr"]
        self.schedule.step()
        if self.state.metrics["embedding_spread"] < COLLAPSED_SPREAD:
            logger.warning("All slices get nearly the same embedding. If that lasts, lower --learning_rate.")
        if self.state.epoch == self.state.max_epochs:
            self.compute.measure_statistics(self.network.encoder, self.batches.streams["target"].sample)
