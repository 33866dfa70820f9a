"""A restored value is a copy. What others held on to, such as a weight, has to stay the same thing all the same."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from support.resumable import Recipe, after_batch, assert_same
from support.training import Model


class TorchsLayers(Model):
    """Those that keep weights, or what follows from them, in plain attributes too."""

    def __init__(self):
        super().__init__()
        self.recurrent = nn.ModuleList(
            [nn.LSTM(4, 4, num_layers=5), nn.GRU(4, 4), nn.utils.weight_norm(nn.RNN(4, 4), "weight_hh_l0")]
        )
        norms = (
            nn.utils.weight_norm,
            nn.utils.spectral_norm,
            parametrizations.spectral_norm,
            parametrizations.orthogonal,
        )
        self.others = nn.Sequential(
            *(norm(nn.Linear(4, 4)) for norm in norms),
            prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
            nn.BatchNorm1d(4),
            nn.TransformerEncoderLayer(4, 2, 4),
            nn.LazyLinear(4),
        )

    def training_step(self, batch, batch_idx):
        hidden = batch / 16
        for layer in self.recurrent:
            hidden = hidden + layer(hidden)[0]
        return super().training_step(batch, batch_idx) + self.others(hidden).square().mean()


class SharesFromTheStart(Model):
    def __init__(self):
        super().__init__()
        weight = self.net[0].weight
        self.listed, self.rows = list(self.net.parameters()), (weight[0], weight[1])
        self.codes, self.moved = [torch.ones(2, requires_grad=True)], [torch.ones(2, requires_grad=True)]
        self.losses, self.table = [], np.zeros(4)
        self.by_name = {"losses": self.losses, "half": self.table[:2], "weights": self.net.state_dict(), "steps": 0}
        self.average, self.averages = weight.data, [weight.data]

    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), *self.codes, *self.moved], lr=0.001)

    def training_step(self, batch, batch_idx):
        loss, weight = super().training_step(batch, batch_idx), self.net[0].weight
        self.losses.append(loss.item())
        self.table += 1
        self.by_name["steps"] += 1
        self.moved[0].data = 0.9 * self.moved[0].data
        for _ in range(3):  # so that a new tensor comes to lie where the first one was
            self.average, self.averages[0] = (
                self.average.lerp(weight.data, 0.1),
                self.averages[0].lerp(weight.data, 0.2),
            )
        named = self.by_name
        numbers = len(named["losses"]), named["half"].sum(), named["weights"]["0.bias"].sum(), named["steps"]
        numbers += self.average.sum(), self.averages[0].sum()
        penalty = sum(each.square().mean() for each in (*self.listed, *self.rows, *self.codes, *self.moved))
        return loss * (1 + float(sum(numbers)) % 1) + penalty


class SharesLater(Model):
    def __init__(self):
        super().__init__()
        self.even, self.odd, self.first = [], [], None

    def on_train_epoch_start(self):
        self.current = self.odd if self.current_epoch % 2 else self.even
        self.decayed, self.row = tuple(each.data for each in self.net.parameters()), self.net[0].weight[1]

    def training_step(self, batch, batch_idx):
        self.first = self.first or self.net.state_dict()
        for each in self.decayed:
            each.mul_(0.9)
        self.current.append(batch_idx)
        scale = len(self.odd) + self.first["0.bias"].sum()
        return super().training_step(batch, batch_idx) * (1 + scale % 1) + self.row.square().mean() * len(self.odd)


class FilledByAHook(Model):
    """The sanity check, which a resume skips, has changed the list before training starts."""

    def __init__(self):
        super().__init__()
        activations = self.activations = []
        self.net[0].register_forward_hook(lambda module, inputs, output: activations.append(output))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) + self.activations[-1].mean()
        self.activations.clear()
        return loss


class KeepsTheKindOfItsValues(Model):
    def __init__(self):
        super().__init__()
        self.indices, self.change, self.transposed = [], None, torch.zeros(2, 3).T
        self.by_pair, self.totals = {(0, 1): self.indices}, defaultdict(lambda: 0.5)

    def training_step(self, batch, batch_idx):
        if self.change is None:
            self.change = torch.zeros(4, requires_grad=True)
        self.change.data += 0.1 * torch.autograd.grad(self.net(batch + self.change).sum(), self.change)[0]
        self.indices.append(batch_idx)
        self.totals[batch_idx] += self.transposed.T.view(-1).sum().item()
        self.transposed = torch.rand(2, 3).T
        scale = len(self.by_pair[0, 1]) + sum(self.totals.values())
        return super().training_step(batch + self.change.detach(), batch_idx) * scale


class Counted(Model):
    steps = 0
    losses = []  # noqa: RUF012


class KeepsStateInItsClass(Counted):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        Counted.steps += 1
        self.losses.append(loss.item())
        return loss * (1 + (self.steps / 7 + sum(self.losses)) % 1)


@pytest.mark.parametrize(
    "model",
    [TorchsLayers, SharesFromTheStart, SharesLater, FilledByAHook, KeepsTheKindOfItsValues, KeepsStateInItsClass],
)
def test_what_was_one_thing_stays_one(model):
    recipe = Recipe(model=model)
    first = recipe.leg(stop=after_batch(1))
    second = recipe.leg(1, first.checkpoint, after_batch(5))
    assert_same([first, second, recipe.leg(2, second.checkpoint)], recipe.leg())


def test_a_table_by_id_is_named_and_left_alone():
    class CountsById(Model):
        def on_fit_start(self):
            self.counts = {id(each): 0 for each in self.parameters()}

        def on_before_optimizer_step(self, optimizer):
            self.counts[id(self.net[0].weight)] += 1

    first, second = CountsById(), CountsById()
    stopped = Recipe(model=lambda: first).run(stop=after_batch(1))
    (warning,) = Recipe(model=lambda: second).run(resume=stopped.checkpoint).warnings
    assert "model.counts has ids of objects" in warning and second.trainer.global_step == 8


def test_a_frozen_copy_whose_data_is_replaced_keeps_its_parameters():
    class WithATeacher(Model):
        def __init__(self):
            super().__init__()
            self.teachers = [nn.Linear(4, 1).requires_grad_(False)]

        def training_step(self, batch, batch_idx):
            for each in self.teachers[0].parameters():
                each.data = 0.9 * each.data
            return super().training_step(batch, batch_idx) * self.teachers[0](batch).mean()

    recipe = Recipe(model=WithATeacher)
    stopped = recipe.leg(stop=after_batch(0))
    assert_same([stopped, recipe.leg(1, stopped.checkpoint)], recipe.leg())


class KeepsLargeArrays(Model):
    def __init__(self):
        super().__init__()
        self.scores, self.table, self.window = np.zeros(10**6, np.float32), np.zeros((4, 2)), None

    def training_step(self, batch, batch_idx):
        if self.window is None:
            self.window = self.table[1:, 1]
        self.scores[1] += 1
        self.table += 1
        return super().training_step(batch, batch_idx) * float(self.scores[1] + self.window.sum())


def test_one_changed_number_among_a_million_and_a_late_view_of_an_array():
    recipe = Recipe(model=KeepsLargeArrays)
    stopped = recipe.run(stop=after_batch(1))
    assert_same([stopped, recipe.run(1, stopped.checkpoint)], recipe.run())
