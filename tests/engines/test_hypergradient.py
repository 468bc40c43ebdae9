"""The engine's own step, held to autograd through the unrolled equations."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call

from custom.data.batches import Batch
from custom.engines.baselines import MultiTask, TiedWeights
from custom.engines.compute import Compute
from custom.engines.hypergradient import ExactHypergradient, FiniteDifferences
from custom.engines.learner import Learner
from custom.engines.three_level_trainer import ThreeLevelTrainer
from custom.engines.weighting import LearnedWeights
from custom.losses import CDRSLoss, EmbeddingDistance, PairwiseSimilarity, PseudoLabels
from custom.networks import ScanClassifier, SliceEncoder
from tests.support import DEVICES

SOURCE_RATE, TARGET_RATE, LAMBDA = 0.03, 0.02, 0.7
SOURCE_CLASS_WEIGHTS, TARGET_CLASS_WEIGHTS = torch.tensor([0.75, 1.5]), torch.tensor([0.5, 1.0, 2.0])
MEANINGS = torch.tensor([[True, False, False], [False, True, True]])


class SmoothEncoder(nn.Sequential):
    name = "smooth"

    def __init__(self, width):
        super().__init__(nn.Conv2d(1, 3, 8, 8), nn.Tanh(), nn.Flatten(), nn.Linear(48, width), nn.Tanh())
        self.width = width


def timm_encoder(frozen_stages, batch_norm):
    encoder = SliceEncoder("test_resnet", pretrained=False, frozen_stages=frozen_stages, batch_norm=batch_norm)
    for module in encoder.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.data.uniform_(0.5, 1.5), module.running_var.uniform_(0.5, 1.5)
            module.running_mean.normal_(0, 0.1)
    return encoder


class RecordedWeights(LearnedWeights):
    def update(self, rows, hypergradient):
        self.hypergradient = hypergradient.detach()


class Problem:
    def __init__(self, source_encoder, target_encoder, source_lengths, source_pooling, device="cpu"):
        def batch(lengths, classes):
            slices = (torch.rand(sum(lengths), 1, 32, 32) * torch.rand(sum(lengths), 1, 1, 1) * 255).byte()
            rows = torch.arange(len(lengths))
            return Batch(slices, torch.tensor(lengths), rows % classes, rows).to(torch.device(device))

        self.device = device
        self.source = ScanClassifier(source_encoder, 2, source_pooling, 5, dropout=0.3).double().to(device)
        self.target = ScanClassifier(target_encoder, 3, "lstm", 6, dropout=0.3).double().to(device)
        self.batches = {
            "source": batch(source_lengths, 2),
            "target": batch([4, 2, 3], 3),
            "validation": batch([2, 3], 3),
        }
        self.weights = torch.rand(len(source_lengths), dtype=torch.float64).to(device)

    def by_engine(self, method, chunk_size=100, ranked_slices=100, kind=ThreeLevelTrainer, transfer=None):
        self.masks = {}

        def learner(name, network, rate, class_weights):
            network = copy.deepcopy(network).train()

            def record_first_mask(module, inputs, output):
                self.masks.setdefault(name, (output != 0).double() / 0.7)

            network.head.dropout.register_forward_hook(record_first_mask)
            optimizer = torch.optim.SGD(network.parameters(), rate)
            return Learner(network, optimizer, None, class_weights)

        compute, weights = Compute(self.device, False, chunk_size), RecordedWeights(len(self.weights))
        weights.values = self.weights.clone()
        self.trainer = kind(
            source=learner("source", self.source, SOURCE_RATE, SOURCE_CLASS_WEIGHTS),
            target=learner("target", self.target, TARGET_RATE, TARGET_CLASS_WEIGHTS),
            **{"weights": weights, "transfer_weight": LAMBDA, "hypergradient": method()},
            **{"transfer": transfer or CDRSLoss(), "ranked_slices": ranked_slices, "meanings": MEANINGS},
            **{"batches": [self.batches], "compute": compute, "max_epochs": 1, "seed": 0},
        )
        torch.manual_seed(1)
        self.losses = self.trainer.step(self.batches)
        return weights.hypergradient

    def by_unrolling(self, method="cdrs"):
        """Eq. 5 to 10 as they are written, with the dropout masks that the engine drew."""

        def encode(network, parameters, *batches):
            own = {name.removeprefix("encoder."): value for name, value in parameters.items() if "encoder." in name}
            slices = torch.cat([batch.slices for batch in batches]).double() / 255
            features = functional_call(network.encoder.train(), own, slices)
            return features.split([len(batch.slices) for batch in batches])

        def losses(network, parameters, batch, class_weights, mask):
            alongside = [examples] if batch is scans else []  # they share batch statistics
            head = copy.deepcopy(network.head)
            head.dropout = nn.Identity()
            head.dropout.register_forward_hook(lambda module, inputs, output: output * mask)
            own = {name.removeprefix("head."): value for name, value in parameters.items() if name.startswith("head.")}
            logits = functional_call(head, own, (encode(network, parameters, batch, *alongside)[0], batch.lengths))
            return -logits.log_softmax(1)[batch.rows, batch.labels] * class_weights.to(logits)[batch.labels]

        def tie(one, other):
            return sum((one[name] - other[name]).square().sum() for name in one if name.startswith("encoder."))

        def transfer(next_theta):
            if method in ("regw", "mtl"):
                return tie(phi, next_theta)
            (x, d), (y, e) = encode(self.source, next_theta, scans, examples), encode(self.target, phi, scans, examples)
            if method == "rege":
                return (x - y).square().mean()
            a, b = ((one[:, None] - other).square().sum(2).sqrt().min(1).values for one, other in ((x, d), (y, e)))
            return torch.stack(
                [torch.relu(-(a[i] - a[j]) * (b[i] - b[j])) for j in range(len(a)) for i in range(j)]
            ).mean()

        def stepped(parameters, loss, rate):
            slopes = torch.autograd.grad(loss, [*parameters.values()], create_graph=True)
            return {name: value - rate * slope for (name, value), slope in zip(parameters.items(), slopes, strict=True)}

        examples, scans, held_out = self.batches.values()
        theta, phi = (
            {n: p for n, p in net.named_parameters() if p.requires_grad} for net in (self.source, self.target)
        )
        c = self.weights.clone().requires_grad_()
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN's LSTM has no second derivative
            weighted = c * losses(self.source, theta, examples, SOURCE_CLASS_WEIGHTS, self.masks["source"])
            pull = LAMBDA * tie(theta, {name: value.detach() for name, value in phi.items()}) if method == "mtl" else 0
            self.next_theta = stepped(theta, weighted.mean() + pull, SOURCE_RATE)
            objective = losses(self.target, phi, scans, TARGET_CLASS_WEIGHTS, self.masks["target"]).mean()
            self.next_phi = stepped(phi, objective + LAMBDA * transfer(self.next_theta), TARGET_RATE)
            return torch.autograd.grad(losses(self.target, self.next_phi, held_out, TARGET_CLASS_WEIGHTS, 1).mean(), c)[
                0
            ]


def relative_error(found, truth):
    assert truth.abs().min() > 0
    return ((found - truth).norm() / truth.norm()).item()


SOURCES = [pytest.param([1] * 5, "mean", id="2D source"), pytest.param([2, 1, 3], "lstm", id="3D source")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("chunk_size", "frozen_stages", "batch_norm"), [(100, 0, "frozen"), (3, 2, "frozen"), (100, 0, "batch")]
)
@pytest.mark.parametrize(("lengths", "pooling"), SOURCES)
def test_exact_hypergradient_equals_unrolled_autograd(lengths, pooling, chunk_size, frozen_stages, batch_norm, device):
    torch.manual_seed(0)
    problem = Problem(*(timm_encoder(frozen_stages, batch_norm) for _ in range(2)), lengths, pooling, device)
    error = relative_error(problem.by_engine(ExactHypergradient, chunk_size), problem.by_unrolling())
    print(f"relative error {error:.1e}")
    assert error < 1e-8
    reached = dict(problem.trainer.target.network.named_parameters())
    for name, value in problem.next_phi.items():
        torch.testing.assert_close(reached[name], value, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("lengths", "pooling"), SOURCES)
def test_finite_differences_agree_with_exact_on_a_smooth_network(lengths, pooling):
    torch.manual_seed(0)
    problem = Problem(SmoothEncoder(7), SmoothEncoder(9), lengths, pooling)
    exact = problem.by_engine(ExactHypergradient)
    assert relative_error(exact, problem.by_unrolling()) < 1e-8
    error = relative_error(problem.by_engine(lambda: FiniteDifferences(radius=1e-4)), exact)
    print(f"relative error {error:.1e}")
    assert error < 1e-5


@pytest.mark.parametrize(
    ("method", "parts"),
    [("regw", {"kind": TiedWeights}), ("mtl", {"kind": MultiTask}), ("rege", {"transfer": EmbeddingDistance()})],
)
def test_the_baselines_steps_and_hypergradients_equal_unrolled_autograd(method, parts):
    torch.manual_seed(0)
    problem = Problem(SmoothEncoder(7), SmoothEncoder(7), [1] * 5, "mean")
    assert relative_error(problem.by_engine(ExactHypergradient, **parts), problem.by_unrolling(method)) < 1e-8
    for learner, expected in ((problem.trainer.source, problem.next_theta), (problem.trainer.target, problem.next_phi)):
        torch.testing.assert_close(dict(learner.network.named_parameters()), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("transfer", [PseudoLabels(), PairwiseSimilarity()])
def test_finite_differences_agree_with_exact_for_the_other_transfer_losses(transfer):
    torch.manual_seed(0)
    problem = Problem(SmoothEncoder(7), SmoothEncoder(9), [1] * 5, "mean")
    approximate = problem.by_engine(lambda: FiniteDifferences(radius=1e-4), transfer=transfer)
    assert relative_error(approximate, problem.by_engine(ExactHypergradient, transfer=transfer)) < 1e-5


def test_ranking_a_part_of_the_slices_leaves_each_scans_loss_as_it_was():
    torch.manual_seed(0)
    problem = Problem(SmoothEncoder(7), SmoothEncoder(9), [1] * 5, "mean")
    problem.target.head.dropout.p = 0
    losses = []
    for ranked_slices in (100, 4):
        problem.by_engine(ExactHypergradient, ranked_slices=ranked_slices)
        losses.append((problem.losses["loss/target"] - LAMBDA * problem.losses["loss/transfer"]).item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-12)


def steps_in_every_layout():
    """With chunks for both processes and to spare, with one that stays whole, and with one that is cut in two."""
    found = []
    for chunk_size, batch_norm in ((5, "batch"), (100, "batch"), (100, "frozen")):
        torch.manual_seed(0)
        problem = Problem(*(timm_encoder(1, batch_norm) for _ in range(2)), [2, 1, 3], "lstm")
        slopes = problem.by_engine(ExactHypergradient, chunk_size)
        found.append(
            [slopes / slopes.norm(), *(one.network.state_dict() for one in problem.trainer.learners().values())]
        )
    return found


def run_rank(rank, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.save(steps_in_every_layout(), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_processes_take_the_step_of_one_and_agree_with_each_other_to_the_last_digit(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, steps_in_every_layout(), rtol=1e-8, atol=1e-10)
