"""The `quantization_config`s whose tensors we can read.

The tensors say which layers are in FP8, and with what scales. A config is read only for what they
cannot say: that a block has another size, or that something else must be applied with them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

_BLOCKS = ([128, 128], [1, 128], [1, 32])
_GROUP_SIZES = (128, 32)


def with_sub_configs(config: Any) -> Iterator[Any]:
    """Any of them may carry the scheme."""
    yield config
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            yield from with_sub_configs(part)


def check(scheme: Any) -> None:
    """`scheme` is a `quantization_config`, or None."""
    if scheme is None:
        return
    if hasattr(scheme, "to_dict"):
        scheme = scheme.to_dict()
    if not isinstance(scheme, Mapping):
        raise _unknown("quantization_config", scheme, "a mapping")
    method = _plain(scheme.get("quant_method"))
    if method in ("fp8", "mxfp8"):
        _check_fine_grained(scheme)
    elif method == "compressed-tensors":
        _check_compressed_tensors(scheme)
    else:
        expected = "'fp8', 'mxfp8' or 'compressed-tensors'"
        raise _unknown("quantization_config.quant_method", method, expected)


def check_weights(weights: Mapping[str, Any], key: str) -> None:
    """One of compressed-tensors' descriptions of a weight."""
    for field, expected in (("type", "float"), ("num_bits", 8)):
        if (value := _plain(weights.get(field))) != expected:
            raise _unknown(f"{key}.{field}", value, repr(expected))
    strategy = _plain(weights.get("strategy"))
    if strategy == "block":
        check_block(weights.get("block_structure"), f"{key}.block_structure")
    elif strategy == "group":
        if weights.get("group_size") not in _GROUP_SIZES:
            raise _unknown(f"{key}.group_size", weights.get("group_size"), "128 or 32")
    elif strategy not in ("tensor", "channel"):
        raise _unknown(f"{key}.strategy", strategy, "'tensor', 'channel', 'block' or 'group'")


def _check_fine_grained(scheme: Mapping[str, Any]) -> None:
    if (block := scheme.get("weight_block_size")) is not None:
        check_block(block, "quantization_config.weight_block_size")
    for field, expected in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        if scheme.get(field) not in (None, expected):
            raise _unknown(f"quantization_config.{field}", scheme[field], repr(expected))


def _check_compressed_tensors(scheme: Mapping[str, Any]) -> None:
    if transforms := scheme.get("transform_config"):
        raise _unknown("quantization_config.transform_config", transforms, "no transforms")
    if (packing := (scheme.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unknown("quantization_config.sparsity_config.format", packing, "'dense'")
    for name, group in (scheme.get("config_groups") or {}).items():
        key = f"quantization_config.config_groups.{name}"
        if isinstance(group, Mapping):
            if group.get("weights") is not None:
                check_weights(group["weights"], f"{key}.weights")
        elif "FP8" not in name.upper():  # a preset's name, with a list of targets
            raise _unknown(key, group, "FP8 weights")


def check_block(block: Any, key: str) -> None:
    if not isinstance(block, list | tuple) or list(block) not in _BLOCKS:
        raise _unknown(key, block, " or ".join(map(str, _BLOCKS)))


def _plain(value: Any) -> Any:
    return getattr(value, "value", value)  # of an enum


def _unknown(key: str, value: Any, expected: str) -> ValueError:
    return ValueError(f"'{key}' is {value!r}, which is not a scheme that we read: only {expected}")
