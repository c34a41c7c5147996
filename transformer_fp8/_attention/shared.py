"""Tokens that context parallelism has shared out among ranks."""

from __future__ import annotations

from torch import Tensor

from transformer_fp8._attention.cache import InferenceParams
from transformer_fp8._attention.tokens import Lengths, Mask, Tokens, find_tokens
from transformer_fp8._parallel.context import Exchange, Ranks, refuse_torch_context_parallel


def find_all_tokens(
    ranks: Ranks | None,
    format: str,
    mask_type: str,
    mask: Mask,
    query: Tensor,
    key: Tensor,
    lengths: tuple[Lengths, Lengths],
    cache: InferenceParams | None,
    cross: bool,
) -> Tokens:
    """`find_tokens`, where the tensors are this rank's, and the mask and lengths cover all."""
    refuse_torch_context_parallel()
    if ranks is None:
        return find_tokens(format, mask_type, mask, query, key, lengths, cache, cross)
    if cache is not None:
        raise NotImplementedError("inference_params is not implemented with a cp_group")
    query, key = ranks.whole(query, format), ranks.whole(key, format)
    tokens = find_tokens(format, mask_type, mask, query, key, lengths, None, cross)
    bounds = [side.cumulative if side.padded is None else side.padded for side in lengths]
    queries = Exchange.of(ranks, query, format, bounds[0])
    alike = query.shape == key.shape and (bounds[1] is None or bounds[1] is bounds[0])
    keys = queries if alike else Exchange.of(ranks, key, format, bounds[1])
    return tokens._replace(exchanges=(queries, keys))


def of_own_queries(tokens: Tokens, per_token: Tensor | None) -> Tensor | None:
    if per_token is None or not tokens.exchanges:
        return per_token
    of_queries, _ = tokens.exchanges
    return of_queries.own(per_token)


def of_own_keys(tokens: Tokens, per_token: Tensor | None) -> Tensor | None:
    if per_token is None or not tokens.exchanges:
        return per_token
    _, of_keys = tokens.exchanges
    return of_keys.own(per_token)
