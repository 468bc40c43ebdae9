"""The three-level problem as one would write it without our engine: on Betty, and unrolled under autograd."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.func import functional_call

from custom.engines.compute import trainable
from custom.engines.three_level_trainer import draw
from custom.losses import Encodings


class Losses(nn.Module):
    """The three levels' losses, on a trainer's networks, which are channels-last already."""

    def __init__(self, trainer, autocast=False):
        super().__init__()
        self.trainer, self.autocast = trainer, autocast
        self.source, self.target = trainer.source.network, trainer.target.network
        self.weights = nn.ParameterList([trainer.weights.values.clone()])

    def take(self, batches):
        self.examples, self.scans, self.held_out = (batches[name] for name in ("source", "target", "validation"))
        self.ranked, self.others = draw(len(self.scans.slices), self.trainer.ranked_slices)
        self.anchors = self.examples.slices[draw(len(self.examples.slices), self.trainer.ranked_slices)[0]]

    def forward(self, level):
        return getattr(self, f"of_{level}")()

    def of_source(self):
        losses = self.trainer.source.losses(self.encode(self.source, self.examples.slices), self.examples)
        return (self.weights[0][self.examples.rows] * losses).mean()

    def of_target(self):
        compared, counts = (
            torch.cat([self.scans.slices[self.ranked], self.anchors]),
            [len(self.ranked), len(self.anchors)],
        )
        teacher, pupil = (Encodings(*self.encode(one, compared).split(counts)) for one in (self.source, self.target))
        rest = [self.encode(self.target, self.scans.slices[self.others])] if len(self.others) else []
        features = torch.cat([pupil.target, *rest])[torch.cat([self.ranked, self.others]).argsort()]
        transfer = self.trainer.transfer(teacher, pupil)
        return self.trainer.target.losses(features, self.scans).mean() + self.trainer.transfer_weight * transfer

    def of_weights(self):
        return self.trainer.target.losses(self.encode(self.target, self.held_out.slices), self.held_out).mean()

    def encode(self, network, slices):
        with torch.autocast(slices.device.type, torch.bfloat16) if self.autocast else nullcontext():
            return network.encoder(slices / 255).float()

    def update_weights(self, slopes):
        self.trainer.weights.update(self.examples.rows, slopes[self.examples.rows])
        self.weights[0].data.copy_(self.trainer.weights.values)


def on_betty(trainer, radius, autocast=False, precision="fp32"):
    """`darts` is Betty's fastest solver, and the paper's. Its own `precision` needs a GPU."""
    from betty.configs import Config, EngineConfig
    from betty.engine import Engine
    from betty.problems import ImplicitProblem

    losses = Losses(trainer, autocast)

    class Level(ImplicitProblem):
        def training_step(self, batch):
            return losses(self.name)

        def get_batch(self):
            return ()

        def trainable_parameters(self):
            return [*trainable(self.module).values()]

        def patch_optimizer(self):
            """It keeps the fused optimiser that ours has, with its groups and state."""

    class WeightLevel(Level):
        def custom_optimizer_step(self):
            losses.update_weights(losses.weights[0].grad)

    config = Config(type="darts", darts_alpha=radius, precision=precision)
    source, target = (Level(name, config, one.network, one.optimizer) for name, one in trainer.learners().items())
    weights = WeightLevel("weights", config, losses.weights)
    dependencies = {"l2u": {source: [target], target: [weights]}, "u2l": {weights: [source]}}
    strategy = "gpu" if trainer.compute.device.type == "cuda" else "cpu"
    engine = Engine([source, target, weights], EngineConfig(strategy=strategy), dependencies)

    def step(batches):
        losses.take(batches)
        engine.train_step()

    return step


def unrolled(trainer):
    losses = Losses(trainer)
    if lstm := trainer.target.network.head.lstm:  # cuDNN's has no second derivative
        lstm.forward = torch.backends.cudnn.flags(enabled=False)(lstm.forward)

    def stepped(level, learner, below):
        """Adam takes the step, and autograd sees a plain one of the same learning rate."""
        live = {f"{level}.{name}": value for name, value in trainable(learner.network).items()}
        point = {name: value.clone() for name, value in live.items()}
        slopes = torch.autograd.grad(
            functional_call(losses, below | point, level), [*point.values()], create_graph=True
        )
        for value, slope in zip(live.values(), slopes, strict=True):
            value.grad = torch.empty_like(value).copy_(slope.detach())
        learner.step()
        changes = (learner.learning_rate * (slope - slope.detach()) for slope in slopes)
        return {name: value.detach() - change for (name, value), change in zip(live.items(), changes, strict=True)}

    def step(batches):
        losses.take(batches)
        phi = stepped("target", trainer.target, stepped("source", trainer.source, {}))
        losses.update_weights(torch.autograd.grad(functional_call(losses, phi, "weights"), losses.weights[0])[0])

    return step
