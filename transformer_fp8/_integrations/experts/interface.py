"""Experts that run through transformers' experts interface.

Their forward looks an implementation up by a name in the config, on every call. That config is
shared by a model's layers, and perhaps by other models. So we leave it alone, and a converted
module sees it through a view that names our implementation. That also reaches a forward that
transformers' expert parallelism has already taken hold of.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from transformer_fp8._delayed.state import DelayedState
from transformer_fp8._integrations.experts.base import StackedExperts
from transformer_fp8._precision.layer import FP8_OFF

_NAME, _VIEW = "transformer_fp8", "_fp8_config"


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class _ConfigView:
    _experts_implementation = _NAME

    def __init__(self, config: Any) -> None:
        object.__setattr__(self, "_config", config)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_config"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)


class Experts(StackedExperts):
    has_gate: bool
    is_transposed: bool
    _fp8_config: _ConfigView  # apart from `config`, which torch 2.11 cannot compile a read of

    @property
    def config(self) -> Any:
        return self._fp8_config

    @config.setter
    def config(self, config: Any) -> None:
        stock = config._config if isinstance(config, _ConfigView) else config
        vars(self).update({"config": stock, _VIEW: _ConfigView(stock)})

    @property
    def _flipped(self) -> bool:  # type: ignore[override]
        return self.is_transposed

    def _weight_names(self) -> list[list[str]]:
        return [[name] for name in weight_names(self)]

    def _start_with(self, state: DelayedState) -> None:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        ALL_EXPERTS_FUNCTIONS.register(_NAME, _forward)
        self.config = vars(self)["config"]
        super()._start_with(state)

    def _stop(self) -> None:
        super()._stop()
        del vars(self)[_VIEW]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state[_VIEW]
        return state

    def _is_gated(self) -> bool:
        return self.has_gate

    def _has_own_gate(self) -> bool:
        gate: Any = type(self)._apply_gate  # type: ignore[attr-defined]
        is_default = gate.__name__ == "_default_apply_gate" and "_apply_gate" not in self.__dict__
        return self.has_gate and not is_default

    def _last_norm(self) -> Any:
        return (
            self._apply_post_expert_norm if getattr(self, "has_post_expert_norm", False) else None
        )


def _forward(experts: Any, *args: Any, **kwargs: Any) -> Tensor:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    if not isinstance(experts, Experts):
        raise ValueError(
            f"experts_implementation={_NAME!r} is not for choosing by hand. Leave it out, and call "
            "transformer_fp8.convert(model)."
        )
    # Families name the three differently, but all list them in this order.
    own_forward = type(experts).forward.__wrapped__  # type: ignore[attr-defined]
    names = own_forward.__code__.co_varnames[1 + len(args) : 4]
    input, ids, weights = *args, *[kwargs[name] for name in names]
    call = experts._precision.call(input, experts.training)
    if call is None and experts._store.stock_product:
        chosen = experts.config._config._experts_implementation
        stock = ALL_EXPERTS_FUNCTIONS.get_interface(chosen, own_forward)
        output: Tensor = stock(experts, input, ids, weights)
        return output
    return experts._run(call or FP8_OFF, input, ids, after=weights)
