"""One rank's training step: the trace, the optimizer, and the state that stays in memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from transformer_fp8._estimate import aten_prices, depth
from transformer_fp8._estimate import kernel_figures as figures
from transformer_fp8._estimate.cards import Card
from transformer_fp8._estimate.costs import FP32_BYTES, OTHER, Cost, Label, one_pass
from transformer_fp8._estimate.subjects import Job, Subject
from transformer_fp8._estimate.trace import trace
from transformer_fp8._optim import state as states
from transformer_fp8.recipe import Recipe

_GATHERED_BLOCKS = 2  # the one that runs, and the next


class Counts(NamedTuple):
    """Each grows in step with the number of blocks."""

    costs: dict[Label, Cost]
    activation_bytes: int
    weight_bytes: int
    trained: int  # the weights that get a gradient
    trained_bytes: int
    narrow_trained: int  # those of them that need an FP32 copy
    state_bytes: int  # of our AdamW, if the job has it
    trained_tensors: int


class Memory(NamedTuple):
    """Bytes on one rank."""

    activations: int
    weights: int
    gradients: int
    optimizer: int


class Step(NamedTuple):
    costs: dict[Label, Cost]
    memory: Memory


class Estimator:
    def __init__(self, subject: Subject, card: Card, job: Job | None = None) -> None:
        self.subject, self.card, self.job = subject, card, job or Job()
        self.ranks = self.job.ranks
        self.depths = depth.depths_for(subject.stock)

    def step(
        self, recipe: Recipe | None, watch: Callable[[nn.Module], object] = lambda _: None
    ) -> Step:
        """Stock BF16 if there is no recipe. `watch` sees each module before it is traced."""
        counts = self._whole(partial(self._count, recipe, watch))
        if not self.subject.has_optimizer:
            memory = Memory(counts.activation_bytes, counts.weight_bytes, counts.trained_bytes, 0)
            return Step(counts.costs, memory)
        if recipe is not None and self.job.optimizer is not None:
            return self._with_our_optimizer(counts)
        label, cost = aten_prices.adamw(counts.trained // self.ranks, self.card.rates)
        return Step(counts.costs | {label: cost}, self._memory(counts))

    def _with_our_optimizer(self, counts: Counts) -> Step:
        """It needs no copy of the weights, and their gradients have their own dtype."""
        trained, state = counts.trained_bytes // self.ranks, counts.state_bytes // self.ranks
        weights = counts.weight_bytes // self.ranks
        if self.ranks > 1:
            weights += self._gathered_bytes()
        # A gradient that is freed at once has been counted with the activations.
        gradients = 0 if self.job.step_in_backward else trained
        per_launch = 1 if self.job.step_in_backward else figures.ADAM_TENSORS_IN_LAUNCH
        cost = one_pass(
            3 * trained + 2 * state,
            self.card,
            figures.ADAM_INSTRUCTIONS[str(self.job.optimizer)] * counts.trained / self.ranks,
            math.ceil(counts.trained_tensors / per_launch),
        )
        memory = Memory(counts.activation_bytes, weights, gradients, state)
        return Step(counts.costs | {Label(OTHER, "adam_step"): cost}, memory)

    def _state_bytes(self, parameter: Tensor) -> int:
        if self.job.optimizer is None:
            return 0
        group = {"state": self.job.optimizer, "remainders": self.job.remainders}
        state = states.fitted({}, parameter, states.form_of(parameter, group))
        return sum(tensor.nbytes for tensor in state.values() if tensor.is_meta)

    def _whole(self, count: Callable[[int | None], Counts]) -> Counts:
        if self.depths is not None:
            try:
                shallow, deep = count(self.depths.shallow), count(self.depths.deep)
                return _extrapolated(shallow, deep, self.depths.repeats)
            except IndexError:  # it counts its blocks by the config
                self.depths = None
        return count(None)

    def _count(
        self, recipe: Recipe | None, watch: Callable[[nn.Module], object], blocks: int | None
    ) -> Counts:
        module = self.subject.adapted(depth.cut_to(self.subject.stock, blocks))
        if recipe is not None:
            module = self.subject.in_fp8(module, recipe)
        watch(module)
        trained: dict[int, Tensor] = {}

        # As sharding does. What is kept of a gradient is counted with the state.
        def hand_over(parameter: Tensor) -> None:
            trained[id(parameter)], parameter.grad = parameter, None

        hooks = [
            parameter.register_post_accumulate_grad_hook(hand_over)
            for parameter in module.parameters()
            if parameter.requires_grad
        ]
        costs, peak_bytes = trace(partial(self.subject.step, module), self.card)
        for hook in hooks:
            hook.remove()
        return Counts(
            costs,
            peak_bytes,
            depth.weight_bytes(module),
            trained=sum(p.numel() for p in trained.values()),
            trained_bytes=sum(p.nbytes for p in trained.values()),
            narrow_trained=sum(p.numel() for p in trained.values() if p.itemsize < FP32_BYTES),
            state_bytes=sum(map(self._state_bytes, trained.values())),
            trained_tensors=len(trained),
        )

    def _memory(self, counts: Counts) -> Memory:
        fp32_shard = FP32_BYTES * counts.trained // self.ranks
        if self.ranks == 1:
            weights = counts.weight_bytes + FP32_BYTES * counts.narrow_trained
        else:
            frozen_shard = (counts.weight_bytes - counts.trained_bytes) // self.ranks
            weights = frozen_shard + fp32_shard + self._gathered_bytes()
        return Memory(counts.activation_bytes, weights, fp32_shard, 2 * fp32_shard)

    def _gathered_bytes(self) -> int:
        blocks = sorted(map(depth.weight_bytes, depth.stack_of(self.subject.stock)))
        outside = depth.weight_bytes(self.subject.stock) - sum(blocks)
        return max(outside, 0) + sum(blocks[-_GATHERED_BLOCKS:])


def _extrapolated(shallow: Counts, deep: Counts, repeats: int) -> Counts:
    costs = {}
    for label in shallow.costs | deep.costs:
        low, high = shallow.costs.get(label, Cost()), deep.costs.get(label, Cost())
        costs[label] = low.plus(high.plus(low, -1), repeats)
    _, *lows = shallow
    _, *highs = deep
    sizes = (low + repeats * (high - low) for low, high in zip(lows, highs, strict=True))
    return Counts(costs, *sizes)
