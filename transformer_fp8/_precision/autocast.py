"""The context that switches FP8 on or off."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from transformer_fp8._core.groups import group_name
from transformer_fp8._core.torch_internals import in_backward
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._delayed import update
from transformer_fp8._delayed.registry import Binding
from transformer_fp8._delayed.state import DEFAULT_RECIPE, registry
from transformer_fp8._precision import regions, tracing
from transformer_fp8.recipe import DelayedScaling, Recipe, _check_recipe


class fp8_autocast:
    """A context, or a decorator, that switches FP8 on or off for this library's layers.

    Put the forward pass inside it. The backward pass uses the precision that its forward pass had.
    If contexts are nested, the innermost decides.

    Args:
        enabled: True runs the layers inside in FP8. False runs them in high precision, even those
            that have a recipe of their own.
        calibrating: Records amax for `DelayedScaling` even without gradients or with
            `enabled=False`, and updates the scales on leaving. Other recipes have nothing to
            calibrate, and warn.
        fp8_recipe: The recipe for the layers inside. By default each uses its own, or
            `DelayedScaling()` if it has none.
        fp8_group: The process group whose ranks share delayed scales. The default is the group that
            was given to `convert`, or else all ranks.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        fp8_recipe: Recipe | None = None,
        fp8_group: Any = None,
    ) -> None:
        for name, flag in (("enabled", enabled), ("calibrating", calibrating)):
            if flag not in (True, False):
                raise TypeError(f"{name} must be True or False, not {flag!r}")
        _check_recipe(fp8_recipe, "fp8_recipe")
        self._setting = regions.Setting(
            bool(enabled), bool(calibrating), fp8_recipe, group_name(fp8_group)
        )

    def __enter__(self) -> None:
        setting = self._setting
        regions.enter(setting)
        if torch.compiler.is_compiling() and setting.enabled:
            tracing.prepare_context(setting.recipe, setting.group)

    def __exit__(self, error_type: type | None, *_: object) -> None:
        used = regions.leave()
        if error_type is not None:
            return
        if self._setting.calibrating:
            _finish_calibrating()
        if self._setting.enabled and not used:
            _report_idle(self._setting)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def inside(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return inside


@torch.compiler.disable
def _finish_calibrating() -> None:
    update.update_locally(s for s in registry.states() if s.calibrated or s.compiled)


def _report_idle(setting: regions.Setting) -> None:
    recipe = setting.recipe or DEFAULT_RECIPE
    if isinstance(recipe, DelayedScaling) and torch.is_grad_enabled():
        update.follow_optimizers()
        registry.note_idle_context(Binding(recipe, setting.group))
    warn_once("no FP8 layer ran inside fp8_autocast. Call convert(model) first.", stacklevel=3)


def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
) -> fp8_autocast:
    """Gives an `fp8_autocast`, with the argument names of Transformer Engine 2.9 and later.

    Args:
        enabled: True runs the layers inside in FP8. False runs them in high precision, even those
            that have a recipe of their own.
        calibrating: Records amax for `DelayedScaling` even without gradients or with
            `enabled=False`, and updates the scales on leaving. Other recipes have nothing to
            calibrate, and warn.
        recipe: The recipe for the layers inside. By default each uses its own, or
            `DelayedScaling()` if it has none.
        amax_reduction_group: The process group whose ranks share delayed scales. The default is the
            group that was given to `convert`, or else all ranks.
    """
    _check_recipe(recipe, "recipe")
    return fp8_autocast(enabled, calibrating, recipe, amax_reduction_group)


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Always says True, since FP8 runs wherever the layers do, on a CPU too.

    Args:
        return_reason: Returns the pair `(True, "")` instead, where the string would hold the reason
            for a refusal.
    """
    return (True, "") if return_reason else True


@contextlib.contextmanager
def _rewound(get_tracker: Callable[[], Any] | None, streams: Any) -> Iterator[None]:
    if get_tracker is None:
        yield
        return
    tracker = get_tracker()
    latest = tracker.get_states()
    tracker.set_states(dict(streams))
    try:
        yield
    finally:
        tracker.set_states(latest)


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function, and saves memory by calling it again during the backward pass.

    This is `torch.utils.checkpoint.checkpoint` with Transformer Engine's signature. PyTorch's own
    works with our layers too. You need this one for a compiled function that takes its recipe from
    `fp8_autocast`, and for your own code that draws random numbers from a tracker.

    Args:
        function: The function or module to call.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments, apart from those below.

    Keyword Args:
        use_reentrant: Chooses PyTorch's reentrant kind of checkpoint, and is True by default. The
            other kind is used anyway if no positional argument needs a gradient, or if a keyword
            argument does.
        get_rng_state_tracker: A function that returns a `CudaRNGStatesTracker`, whose streams are
            rewound for the second call.
        distribute_saved_activations: Must be False. With `sequence_parallel=True`, each rank saves
            only its own tokens anyway.
        tp_group: A process group, which has no effect.
        context_fn: Is passed to PyTorch's `checkpoint`, which takes it only with
            `use_reentrant=False`.
        determinism_check: Is passed to PyTorch's `checkpoint`.
        debug: Is passed to PyTorch's `checkpoint`, which takes it only with `use_reentrant=False`.

    Returns:
        Whatever `function` returns.
    """
    if value := kwargs.pop("distribute_saved_activations", None):
        raise NotImplementedError(
            f"checkpoint: distribute_saved_activations={value!r} is not implemented. With "
            "sequence_parallel=True each rank saves only its own tokens."
        )
    group_name(kwargs.pop("tp_group", None), "tp_group")  # only that option would use it
    get_tracker = kwargs.pop("get_rng_state_tracker", None)
    streams = None if get_tracker is None else get_tracker().get_states()
    reentrant = kwargs.pop("use_reentrant", True)
    options = {
        k: kwargs.pop(k) for k in ("context_fn", "determinism_check", "debug") if k in kwargs
    }
    setting = regions.current()

    def replay(*inputs: Any) -> Any:
        if not in_backward():
            return function(*inputs, **kwargs)
        with regions.restored(setting), _rewound(get_tracker, streams):
            return function(*inputs, **kwargs)

    # The reentrant kind would drop the parameters' gradients if no argument wants one, and cannot
    # reach a tensor passed by keyword.
    def wants_grad(values: Any) -> bool:
        return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)

    reentrant = reentrant and wants_grad(args) and not wants_grad(kwargs.values())
    return torch.utils.checkpoint.checkpoint(replay, *args, use_reentrant=reentrant, **options)
