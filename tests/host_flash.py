"""A strict model of PyTorch's CUDA flash attention operators, for CPU tensors.

It follows their contract and not our calling code. It refuses what they refuse, and also what they
accept and then get wrong. Every row that a GPU leaves unwritten is NaN. `backends.host_card` turns
it on.
"""

import contextlib
import dataclasses
import enum
import functools
import itertools
import math
from typing import NamedTuple

import torch

TILE = 128
# Each sequence is a row of the launch grid.
MOST_SEQUENCES = 65535
# The second word of `rng_state` says which forward call made it.
PLAIN, DROPOUT, INFERENCE_ONLY = 1, 2, 3


class Fault(enum.Enum):
    """Ways in which a real card might differ from the contract, for the tests of the probe."""

    MISSING = enum.auto()
    TOP_LEFT = enum.auto()
    WINDOW_OFF_BY_ONE = enum.auto()
    BACKWARD_IGNORES_WINDOW = enum.auto()
    HEADS_INTERLEAVED = enum.auto()
    LOGSUMEXP_IN_BITS = enum.auto()
    KEYLESS_ROWS_UNWRITTEN = enum.auto()
    IGNORES_SEQUSED = enum.auto()


class Call(NamedTuple):
    backward: bool
    query_shape: tuple
    lengths: list  # (queries, keys) of each sequence
    window: tuple


@dataclasses.dataclass
class Card:
    arch: int
    fault: Fault | None
    calls: list[Call] = dataclasses.field(default_factory=list)


_cards: list[Card] = []


@contextlib.contextmanager
def active(arch=90, fault=None):
    _register()
    _cards.append(Card(arch, fault))
    try:
        yield
    finally:
        _cards.pop()


def calls():
    """What the operators have been given since the model was turned on."""
    return _cards[-1].calls


@functools.cache
def _register():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _as_kernel(_forward), "CPU")
    library.impl("_flash_attention_backward", _as_kernel(_backward), "CPU")
    return library


def _as_kernel(function):
    def kernel(*args, **kwargs):
        if not _cards:
            raise NotImplementedError("the flash operators have no kernel for a plain CPU")
        _require(not _has(Fault.MISSING), "this build of PyTorch left it out")
        _require(_cards[-1].arch >= 80, f"sm_{_cards[-1].arch} is older than Ampere")
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    return kernel


def _has(fault):
    return _cards[-1].fault is fault


def _require(condition, complaint):
    if not condition:
        raise RuntimeError(f"flash attention: {complaint}")


def _check_layout(name, tensor):
    _require(tensor.stride(-1) == 1, f"the last axis of {name} has stride {tensor.stride(-1)}")
    # Nothing checks this on a GPU, where the loads are of 16 bytes.
    strides = [tensor.stride(axis) for axis in range(tensor.dim() - 1) if tensor.size(axis) > 1]
    aligned = tensor.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in strides)
    _require(aligned, f"the rows of {name} are not aligned to 16 bytes")


def _check_operands(query, key, value, packed):
    _require(query.dtype in (torch.float16, torch.bfloat16), f"query is {query.dtype}")
    for name, tensor in {"query": query, "key": key, "value": value}.items():
        _require(tensor.dtype == query.dtype, f"{name} is {tensor.dtype}, unlike the query")
        _require(tensor.dim() == (3 if packed else 4), f"{name} has {tensor.dim()} axes")
    (heads, width), key_heads = query.shape[-2:], key.shape[-2]
    _require(0 < width <= 256 and width % 8 == 0, f"the width is {width}")
    _require(key.shape == value.shape, f"key is {key.shape} but value is {value.shape}")
    _require(key.shape[-1] == width, f"the key's width is {key.shape[-1]}, not {width}")
    _require(key_heads and heads % key_heads == 0, f"{key_heads} key heads for {heads} heads")
    _require(packed or query.shape[0] == key.shape[0], "query and key differ in batch size")
    for name, tensor in {"query": query, "key": key, "value": value}.items():
        _check_layout(name, tensor)


def _integers(name, tensor):
    _require(tensor.dtype == torch.int32, f"{name} is {tensor.dtype}")
    _require(tensor.dim() == 1 and tensor.is_contiguous(), f"{name} is not a contiguous vector")
    return tensor.tolist()


def _spans(name, offsets, tokens):
    edges = _integers(name, offsets)
    _require(len(edges) > 1, f"{name} holds no sequence")
    _require(edges == sorted(edges), f"{name} decreases: {edges}")
    _require(edges[0] >= 0 and edges[-1] <= tokens, f"{name} leaves the {tokens} tokens: {edges}")
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def _length(span):
    return span.stop - span.start


def _packed_sequences(query, key, cum_seq_q, cum_seq_k, max_q, max_k, seqused_k):
    queries = _spans("cum_seq_q", cum_seq_q, len(query))
    keys = _spans("cum_seq_k", cum_seq_k, len(key))
    _require(len(queries) == len(keys), "cum_seq_q and cum_seq_k differ in length")
    if seqused_k is not None and not _has(Fault.IGNORES_SEQUSED):
        used = _integers("seqused_k", seqused_k)
        _require(len(used) == len(keys), f"seqused_k has {len(used)} entries for {len(keys)}")
        fits = all(0 <= count <= _length(span) for span, count in zip(keys, used, strict=True))
        _require(fits, f"seqused_k leaves its sequences: {used}")
        keys = [
            slice(span.start, span.start + count) for span, count in zip(keys, used, strict=True)
        ]

    # The two bounds size the grid, so a GPU would silently skip the end of a longer sequence.
    for name, bound, spans in (("max_q", max_q, queries), ("max_k", max_k, keys)):
        longest = max(map(_length, spans))
        _require(bound >= longest, f"{name} is {bound}, but a sequence has {longest} tokens")
    # The decoding shortcut reads the query as [sequences, heads, width], whatever the offsets say.
    if max_q == 1 and query.shape[1] > key.shape[1]:
        one_each = len(query) == len(queries) and all(_length(span) == 1 for span in queries)
        _require(one_each, "with max_q 1 and grouped heads, each sequence needs exactly one query")
    return list(zip(queries, keys, strict=True))


def _window(causal, left, right, max_k):
    """The reach to each side. Both quirks show only where queries outnumber keys."""
    left = -1 if left is None else left
    right = 0 if causal else -1 if right is None else right
    # A side that reaches max_k counts as open.
    left, right = (side if 0 <= side < max_k else math.inf for side in (left, right))
    # Beside a closed left side, an open right side reaches only max_k.
    return left, (min(right, max_k) if left < math.inf else right)


class _Problem:
    """One call's sequences, as tiles of scores."""

    def __init__(self, query, key, value, offsets, bounds, causal, window, scale, seqused_k=None):
        self.packed = offsets[0] is not None
        _require(self.packed == (offsets[1] is not None), "only one cum_seq is given")
        _check_operands(query, key, value, self.packed)
        if self.packed:
            self.sequences = _packed_sequences(query, key, *offsets, *bounds, seqused_k)
        else:
            _require(seqused_k is None, "seqused_k is ignored without cum_seq")
            bounds = (query.shape[1], key.shape[1])
            self.sequences = [
                tuple(slice(row * tokens, (row + 1) * tokens) for tokens in bounds)
                for row in range(len(query))
            ]
        _require(0 < len(self.sequences) <= MOST_SEQUENCES, f"{len(self.sequences)} sequences")
        _require(bounds[0] > 0 or bounds[1] == 0, "with no queries the grid is empty")
        self.window = _window(causal, *window, bounds[1])
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale

        heads, key_heads = query.shape[-2], key.shape[-2]
        self.key_head = torch.arange(heads) // (heads // key_heads)
        if _has(Fault.HEADS_INTERLEAVED):
            self.key_head = torch.arange(heads) % key_heads
        self.query = _by_head(query)
        self.key, self.value = _by_head(key)[self.key_head], _by_head(value)[self.key_head]

    def note(self, backward, query):
        lengths = [(_length(queries), _length(keys)) for queries, keys in self.sequences]
        window = tuple(-1 if side == math.inf else side for side in self.window)
        calls().append(Call(backward, tuple(query.shape), lengths, window))

    def tiles(self, slopes=None):
        """Yields a tile's queries, the keys within its reach, and their masked scores."""
        left, right = self.window
        left -= _has(Fault.WINDOW_OFF_BY_ONE)
        for index, (queries, keys) in enumerate(self.sequences):
            count, key_count = _length(queries), _length(keys)
            shift = 0 if _has(Fault.TOP_LEFT) else key_count - count
            for start in range(0, count, TILE):
                stop = min(start + TILE, count)
                first = min(max(0, start + shift - left), key_count)
                last = max(first, min(key_count, stop + shift + right))
                rows = slice(queries.start + start, queries.start + stop)
                columns = slice(keys.start + first, keys.start + last)
                ahead = torch.arange(first, last) - torch.arange(start, stop)[:, None] - shift
                scores = self.query[:, rows] @ self.key[:, columns].mT * self.scale
                if slopes is not None:
                    scores -= slopes[index, :, None, None] * ahead.abs()
                hidden = (ahead < -left) | (ahead > right)
                yield rows, columns, scores.masked_fill_(hidden, -math.inf)


def _by_head(tensor):
    return tensor.detach().flatten(0, -3).transpose(0, 1).float()


def _like(tensor, by_head):
    return torch.empty_like(tensor).copy_(by_head.transpose(0, 1).reshape(tensor.shape))


def _rounded(values, dtype):
    """Tensor cores take the probabilities, and their gradient, in 16 bits."""
    return values.to(dtype).float()


def _dropout(probability, seed):
    """Gives each tile's factors in turn. The same seed gives the same ones."""
    _require(0 <= probability < 1, f"dropout_p is {probability}")
    if not probability:
        return lambda tile: 1.0
    generator = torch.Generator().manual_seed(seed)
    keep = 1 - probability
    return lambda tile: (torch.rand(tile.shape, generator=generator) < keep) / keep


def _slopes(slopes, sequences, heads):
    if slopes is None:
        return None
    _require(slopes.dtype == torch.float32, f"alibi_slopes is {slopes.dtype}")
    fits = slopes.shape in ((heads,), (sequences, heads)) and slopes.stride(-1) == 1
    _require(fits, f"alibi_slopes has shape {slopes.shape} and strides {slopes.stride()}")
    return slopes.expand(sequences, heads)


def _forward(
    query,
    key,
    value,
    cum_seq_q,
    cum_seq_k,
    max_q,
    max_k,
    dropout_p,
    is_causal,
    return_debug_mask,
    *,
    scale=None,
    window_size_left=None,
    window_size_right=None,
    seqused_k=None,
    alibi_slopes=None,
    **newer,
):
    _require(not newer, f"torch 2.11 has no {', '.join(newer)}")
    _require(not return_debug_mask, "the debug mask is square, and is not modelled")
    inference_only = seqused_k is not None or alibi_slopes is not None
    needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
    _require(not (inference_only and needs_grad), "backward never gets seqused_k or alibi_slopes")
    offsets, window = (cum_seq_q, cum_seq_k), (window_size_left, window_size_right)
    problem = _Problem(
        query, key, value, offsets, (max_q, max_k), is_causal, window, scale, seqused_k
    )
    slopes = _slopes(alibi_slopes, len(problem.sequences), query.shape[-2])
    problem.note(False, query)

    seed = int(torch.randint(2**62, ())) if dropout_p else 0
    dropout = _dropout(dropout_p, seed)
    out = torch.full_like(problem.query, math.nan)
    logsumexp = torch.full(out.shape[:2], math.nan, dtype=torch.float32)
    for rows, columns, scores in problem.tiles(slopes):
        total = scores.logsumexp(-1)
        keyless = total == -math.inf
        weights = (scores - total.masked_fill(keyless, 0)[..., None]).exp()
        out[:, rows] = _rounded(weights * dropout(weights), query.dtype) @ problem.value[:, columns]
        # Plus infinity, so that backward finds probabilities of zero.
        logsumexp[:, rows] = total.masked_fill(keyless | total.isnan(), math.inf)
        if _has(Fault.KEYLESS_ROWS_UNWRITTEN):
            out[:, rows][keyless] = math.nan

    if _has(Fault.LOGSUMEXP_IN_BITS):
        logsumexp /= math.log(2)
    if not problem.packed:
        logsumexp = logsumexp.unflatten(1, query.shape[:2]).transpose(0, 1).contiguous()
    mark = INFERENCE_ONLY if inference_only else DROPOUT if dropout_p else PLAIN
    rng_state = torch.tensor([seed, mark], dtype=torch.uint64)
    unused = torch.zeros((), dtype=torch.uint64)
    return _like(query, out), logsumexp, rng_state, unused, query.new_empty(0)


def _check_saved(query, grad_out, out, logsumexp):
    for name, tensor in {"grad_out": grad_out, "out": out}.items():
        alike = (tensor.dtype, tensor.shape) == (query.dtype, query.shape)
        _require(alike, f"{name} is {tensor.dtype} {tensor.shape}, unlike the query")
        _check_layout(name, tensor.contiguous())
    # A GPU reads it through a bare pointer.
    shape = (*query.shape[:-3], query.shape[-2], query.shape[-3])
    right = logsumexp.dtype == torch.float32 and logsumexp.shape == shape
    _require(right and logsumexp.is_contiguous(), f"logsumexp must be contiguous FP32 {shape}")


def _seed_of(rng_state, dropout_p):
    made_here = rng_state is not None and (rng_state.dtype, rng_state.shape) == (torch.uint64, (2,))
    seed, mark = rng_state.tolist() if made_here else (0, PLAIN)
    _require(mark != INFERENCE_ONLY, "backward never gets seqused_k or alibi_slopes")
    _require(bool(dropout_p) == (mark == DROPOUT), "rng_state is not that of this dropout")
    return seed


def _backward(
    grad_out,
    query,
    key,
    value,
    out,
    logsumexp,
    cum_seq_q,
    cum_seq_k,
    max_q,
    max_k,
    dropout_p,
    is_causal,
    rng_state,
    unused,
    *,
    scale=None,
    window_size_left=None,
    window_size_right=None,
    **newer,
):
    _require(not newer, f"torch 2.11 has no {', '.join(newer)}")
    offsets, window = (cum_seq_q, cum_seq_k), (window_size_left, window_size_right)
    if _has(Fault.BACKWARD_IGNORES_WINDOW):
        window = (None, window_size_right)
    problem = _Problem(query, key, value, offsets, (max_q, max_k), is_causal, window, scale)
    _check_saved(query, grad_out, out, logsumexp)
    width, arch = query.shape[-1], _cards[-1].arch
    too_wide = width > 192 and (width <= 224 or dropout_p) and arch in (86, 89, 120)
    _require(not too_wide, f"sm_{arch} has too little shared memory to train width {width}")
    dropout = _dropout(dropout_p, _seed_of(rng_state, dropout_p))
    problem.note(True, query)

    grad_query = torch.full_like(problem.query, math.nan)
    grad_key = torch.full_like(problem.key, math.nan)
    for _, keys in problem.sequences:
        grad_key[:, keys] = 0
    grad_value = grad_key.clone()

    # The probabilities come from the given `out` and `logsumexp`, which a caller may have changed.
    grad = _by_head(grad_out)
    along_out = (grad * _by_head(out)).sum(-1, keepdim=True)
    totals = logsumexp if problem.packed else logsumexp.transpose(0, 1).flatten(1)
    if _has(Fault.LOGSUMEXP_IN_BITS):
        totals = totals * math.log(2)
    for rows, columns, scores in problem.tiles():
        weights = (scores - totals[:, rows, None]).exp()
        kept = dropout(weights)
        grad_value[:, columns] += _rounded(weights * kept, query.dtype).mT @ grad[:, rows]
        grad_weights = grad[:, rows] @ problem.value[:, columns].mT * kept
        grad_scores = _rounded(weights * (grad_weights - along_out[:, rows]), query.dtype)
        grad_query[:, rows] = grad_scores @ problem.key[:, columns] * problem.scale
        grad_key[:, columns] += grad_scores.mT @ problem.query[:, rows] * problem.scale

    def over_groups(tensor, by_query_head):
        sums = by_query_head.new_zeros(key.shape[-2], *by_query_head.shape[1:])
        parts = _rounded(by_query_head, query.dtype)
        return _like(tensor, sums.index_add_(0, problem.key_head, parts))

    return _like(query, grad_query), over_groups(key, grad_key), over_groups(value, grad_value)
