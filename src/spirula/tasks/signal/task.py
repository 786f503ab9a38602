"""The training of one recipe, as the runner sees it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from spirula.models import SignalModel
from spirula.tasks.signal.recipe import Recipe
from spirula.tasks.signal.runs import Runs
from spirula.tasks.signal.validation import Validation
from spirula.tasks.signal.windows import WindowSampler
from spirula.training.optimizers import rise_and_fall
from spirula.training.runner import Metric, Step
from spirula.training.soap import SOAP

RECIPE = "recipe"  # the recipe's key among a checkpoint's settings
_VALIDATIONS = 24


class SignalTask:
    """Members train in turn, and the model averages those that have begun."""

    metric = Metric("validation_relative_rmse", better="lower")

    def __init__(
        self, model: SignalModel, recipe: Recipe, runs: Runs, validation: Validation
    ) -> None:
        self.model, self.recipe, self.validation = model, recipe, validation
        self.default_steps, self.fingerprint = recipe.steps, f"{runs.fingerprint:08x}"
        self.validations = recipe.members * -(-_VALIDATIONS // recipe.members)
        self.choices: dict[str, Any] = {RECIPE: dataclasses.asdict(recipe)}
        self._runs, self._member = runs, 0
        self._sampler: WindowSampler | None = (
            None  # made once the model is on its device, and resumed
        )

    def optimizer(self) -> torch.optim.Optimizer:
        rate, groups = self.recipe.learning_rate, list[dict[str, Any]]()
        for network in self.model.networks:
            weights = {name: w for name, w in network.named_parameters() if w.requires_grad}
            tops = [weights.pop(name) for name in list(weights) if name.endswith("numerator")]
            groups.append({"params": list(weights.values())})
            groups.append({"params": tops, "lr": rate * self.recipe.numerator_rate})
        return SOAP(groups, rate, betas=(0.9, 0.99))

    def schedule(self, done: float) -> float:
        return rise_and_fall(done * self.model.members % 1, power=1.5)

    def losses(self, step: Step) -> Iterator[Tensor]:
        member = int(step.done * self.model.members)
        if self._sampler is None or member != self._member:
            inputs, self._member = self.validation.inputs, member
            self._sampler = self._sampler or WindowSampler(
                self._runs, inputs, self.model, self.recipe
            )
            self._sampler.restart()
            self.model.shares.zero_()[: member + 1] = 1 / (member + 1)
        yield self._sampler.loss(self.model.networks[member], step.random)

    def validate(self) -> dict[str, float]:
        if self._sampler:  # a checkpoint follows, and it does not hold the walks
            self._sampler.restart()
        return self.validation.figures(self.model)
