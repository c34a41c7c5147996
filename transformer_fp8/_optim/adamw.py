"""`AdamW`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from transformer_fp8._core.steps import parameters_of
from transformer_fp8._optim import in_backward, layout, options
from transformer_fp8._optim import state as states
from transformer_fp8._optim.update import Work, update
from transformer_fp8._parallel import optimizers as parallel

Group = dict[str, Any]


class AdamW(Optimizer):
    """`torch.optim.AdamW` in one fused pass, with 8-bit moments and no master weights.

    With BF16 weights, training then takes about 6 bytes a parameter, weights and gradients
    included. Those weights are rounded stochastically: up or down at random, so that small updates
    are right on average. FP32 weights work too, and FP16 weights get an FP32 copy.

    Every option may differ between parameter groups.

    Args:
        params: The parameters to train, or dicts that define groups of them.
        lr: The learning rate.
        betas: The decay rates of the two moments, which are running averages of the gradient and of
            its square. Each is at least 0 and below 1.
        eps: A small number that is added to the update's denominator.
        weight_decay: The rate at which weights shrink. Each step multiplies them by
            `1 - lr * weight_decay`.
        amsgrad: Must be False, since AMSGrad is not implemented.
        state: How the moments are stored: `"fp8"`, `"bf16"` or `"fp32"`. Vectors, and matrices with
            rows under 32 long, keep FP32 moments anyway.
        remainders: Keeps the 16 bits that each BF16 weight lacks of an FP32, for two more bytes a
            parameter. The weights are then updated exactly as FP32 values.
        step_in_backward: Updates each parameter during the backward pass, as soon as it has its
            gradient, and frees that gradient. You must still call `step()` after each backward
            pass. Clipping, gradient accumulation, `GradScaler`, DDP and FSDP1 then raise an error.
        seed: Chooses the random bits for stochastic rounding. It is from 0 to `2**63 - 1`, and must
            be the same on all ranks.
        maximize: Climbs the gradient instead of descending it.
        foreach: Has no effect, since every step takes many tensors at once.
        capturable: Must be False, since a step cannot be captured in a CUDA graph.
        differentiable: Must be False, since no gradient flows through a step.
        fused: Has no effect, since every step is fused.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        state: str = "fp8",
        remainders: bool = False,
        step_in_backward: bool = False,
        seed: int = 0,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "state": state,
            "remainders": remainders,
            "step_in_backward": step_in_backward,
            "seed": seed,
            "state_version": states.VERSION,
            **self._variant(),
        }
        options.check(defaults)
        self._forget_parameters()
        super().__init__(params, defaults)
        self.register_state_dict_post_hook(_with_savable_state)

    def _variant(self) -> Group:
        return {"decoupled_weight_decay": True, "bias_correction": True}

    def _forget_parameters(self) -> None:
        self._places: dict[Tensor, layout.Place] = {}
        # For those that step inside backward: the number of each one's group, and its own.
        self._watched: dict[Tensor, tuple[int, int]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_copy = not hasattr(self, "_places")  # loading a state dict comes here too
        super().__setstate__(state)
        if is_copy:
            self._forget_parameters()
            self.register_state_dict_post_hook(_with_savable_state)
            self._watch()

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            options.check({**self.defaults, **param_group})
        super().add_param_group(param_group)
        in_backward.unwatch(param_group["params"])  # an earlier optimizer may linger
        self._watch()

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Updates every parameter that has a gradient.

        Args:
            closure: A function that computes the loss and its gradients. It is called first.

        Returns:
            What `closure` returned, or None.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # All is checked and allocated before any weight moves.
        work: list[list[Work]] = [[] for _ in self.param_groups]
        for index, number, parameter in self._numbered():
            if in_backward.is_used(parameter.grad) and parameter in self._watched:
                parameter.grad = None
            elif (gradient := self._gradient_of(parameter)) is not None:
                work[index].append(self._work(index, number, parameter, gradient))
        with torch.no_grad():
            for group, each in zip(self.param_groups, work, strict=True):
                update(each, group)
        # Parameters may have been unfrozen, or swapped for sharded ones.
        self._watch()
        return loss

    def _gradient_of(self, parameter: Tensor) -> Tensor | None:
        return parameter.grad

    def _numbered(self) -> Iterator[tuple[int, int, Tensor]]:
        """Each parameter, after the number of its group and its own."""
        number = 0
        for index, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                yield index, number, parameter
                number += 1

    def _work(self, index: int, number: int, parameter: Tensor, gradient: Tensor) -> Work:
        in_backward.refuse_used(gradient)
        if gradient.layout != torch.strided:
            raise NotImplementedError(f"a gradient must be dense, not {gradient.layout}")
        form = states.form_of(parameter, self.param_groups[index])
        state = self.state.get(parameter, {})
        if not form.describes(state):
            state = self.state[parameter] = states.fitted(state, parameter, form)
        if parameter not in self._places:
            self._places[parameter] = layout.place_of(parameter)
        return Work(parameter, gradient, state, form, number, self._places[parameter])

    def _watch(self) -> None:
        earlier, self._watched = self._watched, {}
        for index, number, parameter in self._numbered():
            if self.param_groups[index]["step_in_backward"] and parameter.requires_grad:
                if parameter not in earlier:
                    in_backward.watch(parameter, self._step_one)
                self._watched[parameter] = index, number

    @torch.no_grad()
    def _step_one(self, parameter: Tensor) -> bool:
        """Returns False if it is no longer to be stepped inside backward."""
        if parameter not in self._watched or parameter.grad is None:
            return False
        index, number = self._watched[parameter]
        update([self._work(index, number, parameter, parameter.grad)], self.param_groups[index])
        return True

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a saved state, and converts it to this optimizer's `state` and `remainders`.

        Args:
            state_dict: The state of this class in any of its forms, of `torch.optim.AdamW`, or of
                Transformer Engine's `FusedAdam`.
        """
        loaded: dict[Tensor, states.State] = {}

        # torch would cast every tensor to its parameter's dtype. So this hook takes the tensors out
        # before torch sees them, and a second one puts them in afterwards.
        def take_out(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            wanted = [len(group["params"]) for group in self.param_groups]
            found = [len(group["params"]) for group in saved["param_groups"]]
            if found != wanted:
                raise ValueError(f"the state has groups of {found} parameters, not {wanted}")
            groups = []
            for own, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
                groups.append(options.loaded(own, theirs))
                for parameter, key in zip(own["params"], theirs["params"], strict=True):
                    if entry := saved["state"].get(key):
                        entry = {"step": theirs.get("step", 0), **entry}
                        form = states.form_of(parameter, own)
                        loaded[parameter] = states.fitted(entry, parameter, form)
            return {**saved, "state": {}, "param_groups": groups}

        parallel.track_optimizer(self)
        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), True),
        ):
            super().load_state_dict(state_dict)


def _with_savable_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    split = parallel.split_parameters(optimizer)
    state = dict(saved["state"])
    for key, parameter in zip(keys, parameters_of(optimizer), strict=True):
        if key in state:
            state[key] = states.for_saving(state[key], parameter, id(parameter) in split)
    return {**saved, "state": state}
