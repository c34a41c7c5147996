"""Cases for casts and single layers."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import transformer_fp8 as te
from transformer_fp8._bench import rivals
from transformer_fp8._bench.harness import Case, Machine, Rival, Work
from transformer_fp8._bench.recipes import RECIPES
from transformer_fp8._core import codec
from transformer_fp8._core.extension import ops
from transformer_fp8._core.specs import (
    CastSpec,
    Fp8Format,
    Grain,
    ScaleSource,
)
from transformer_fp8._estimate.lone_layers import CausalLayer

Shape = tuple[int, ...]
PER_TENSOR = ("current", "delayed")


def shapes(machine: Machine, cpu: Sequence[Shape], gpu: Sequence[Shape]) -> list[Shape]:
    chosen = cpu if machine.is_cpu else gpu
    return [tuple(max(min(16, n), n // machine.shrink) for n in shape) for shape in chosen]


def label(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def cast(machine: Machine) -> Iterator[Case]:
    for shape in shapes(machine, [(4096, 4096), (4099, 4001)], [(32768, 4096), (4099, 4001)]):
        values = torch.randn(shape, dtype=torch.bfloat16)
        state, target = torch.tensor([1 / 64, 64, 0, 1]), torch.empty_like(values)
        delayed = partial(
            ops.cast_recording, [values], codec.rule(CastSpec(source=ScaleSource.GUARDED)), state
        )
        blocks = partial(ops.cast_blocks, [values], Fp8Format.E4M3, transposed=True)
        works: dict[str, tuple[Work, int]] = {
            "copy": (partial(target.copy_, values), 4),
            "delayed, with amax": (delayed, 3),
            "delayed, both layouts": (partial(delayed, transposed=True), 4),
            "current, both layouts": (
                partial(ops.cast, [values], (0, 0, 0, 0), transposed=True),
                6,
            ),
            "row, both layouts": (partial(blocks, Grain.ROW), 6),
            "block, both layouts": (partial(blocks, Grain.BLOCK), 4),
            "mx, both layouts": (partial(blocks, Grain.MICRO), 4),
        }
        field = {
            name: Rival(partial(_given, work), size * values.numel())
            for name, (work, size) in works.items()
        }
        yield Case(f"{label(shape)} BF16 to E4M3", field)


def _given(work: Work) -> Work:
    return work


def _training(
    machine: Machine,
    stock: nn.Module,
    layer_of: Callable[..., nn.Module],
    shape: Shape,
    outputs: int,
    recipes: tuple[str, ...],
    others: str,
) -> dict[str, Rival]:
    """`layer_of(library, **options)` builds our layer, or Transformer Engine's."""
    input = torch.randn(shape, dtype=machine.dtype)
    grad = torch.randn(*shape[:-1], outputs, dtype=machine.dtype)
    layer_of = partial(layer_of, params_dtype=machine.dtype)

    def ours(name: str) -> Work:
        return rivals.step(layer_of(te, recipe=RECIPES[name]), input, grad)

    field = {"baseline": Rival(partial(rivals.step, stock.to(machine.dtype), input, grad))}
    field |= {name: Rival(partial(ours, name)) for name in recipes}
    if others != "none":
        field |= rivals.others(stock, input, grad, layer_of, others == "all")
    return field


def linear_case(
    machine: Machine, shape: Shape, recipes: tuple[str, ...] = tuple(RECIPES), others: str = "all"
) -> Case:
    tokens, width, outputs = shape

    def layer_of(library: Any, **options: Any) -> Any:
        return library.Linear(width, outputs, **options)

    stock = nn.Linear(width, outputs)
    field = _training(machine, stock, layer_of, shape[:2], outputs, recipes, others)
    return Case(label(shape), field, 6 * tokens * width * outputs)


def linear(machine: Machine) -> Iterator[Case]:
    ends: list[Shape] = [(1001, 1003, 1005), (16, 16, 16)]
    cpu: list[Shape] = [(2048, 1024, 4096), (512, 768, 768)]
    for shape in shapes(machine, cpu, [(15872, 4096, 16384), (8192, 14336, 4096)]):
        yield linear_case(machine, shape)
    for shape in shapes(machine, ends, ends):
        yield linear_case(machine, shape, others="eager")


def break_even(machine: Machine) -> Iterator[Case]:
    cpu, gpu = ([(2**power,) * 3 for power in range(first, first + 5)] for first in (7, 9))
    for shape in dict.fromkeys(shapes(machine, cpu, gpu)):
        yield linear_case(machine, shape, PER_TENSOR, "none")


class _LlamaMlp(nn.Module):
    def __init__(self, hidden: int, ffn: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(hidden)
        self.gate, self.up = (nn.Linear(hidden, ffn, False) for _ in range(2))
        self.down = nn.Linear(ffn, hidden, False)

    def forward(self, input: Tensor) -> Any:
        input = self.norm(input)
        return self.down(F.silu(self.gate(input)) * self.up(input))


def _mlp_of(hidden: int, ffn: int, library: Any, **options: Any) -> Any:
    return library.LayerNormMLP(
        hidden, ffn, bias=False, normalization="RMSNorm", activation="swiglu", **options
    )


def mlp(machine: Machine) -> Iterator[Case]:
    ragged = (501, 1003, 2731)
    for shape in shapes(machine, [(512, 1024, 3584), ragged], [(8192, 4096, 14336), ragged]):
        tokens, hidden, ffn = shape
        ours, stock = partial(_mlp_of, hidden, ffn), _LlamaMlp(hidden, ffn)
        others = "eager" if machine.is_cpu else "all"
        field = _training(machine, stock, ours, shape[:2], hidden, PER_TENSOR, others)
        yield Case(f"SwiGLU, {label(shape)}", field, 18 * tokens * hidden * ffn)


def transformer_layer_of(hidden: int, ffn: int, heads: int, library: Any, **options: Any) -> Any:
    return library.TransformerLayer(
        hidden, ffn, heads, hidden_dropout=0, attention_dropout=0, **options
    )


def layer(machine: Machine) -> Iterator[Case]:
    cpu: list[Shape] = [(256, 2, 1024, 4096), (167, 3, 1000, 2731)]
    for shape in shapes(machine, cpu, [(2048, 8, 4096, 16384), (1001, 3, 4000, 10923)]):
        length, batch, hidden, ffn = shape
        heads = max(count for count in range(1, max(2, hidden // 125 + 1)) if hidden % count == 0)
        ours, stock = (
            partial(transformer_layer_of, hidden, ffn, heads),
            CausalLayer(hidden, ffn, heads),
        )
        others = "eager" if machine.is_cpu else "all"
        field = _training(machine, stock, ours, shape[:3], hidden, PER_TENSOR, others)
        flops = 6 * length * batch * hidden * (4 * hidden + 2 * ffn + length)
        yield Case(f"{batch} x {length} tokens, hidden {hidden}, MLP {ffn}", field, flops)


def growth(machine: Machine) -> Iterator[Case]:
    ((tokens, hidden),) = shapes(machine, [(512, 512)], [(4096, 2048)])

    def stack(tokens: int, depth: int) -> Work:
        options = {"recipe": RECIPES["delayed"], "params_dtype": machine.dtype}
        model = nn.Sequential(*(_mlp_of(hidden, 3 * hidden, te, **options) for _ in range(depth)))
        input, grad = (torch.randn(tokens, hidden, dtype=machine.dtype) for _ in range(2))
        return rivals.step(model, input, grad)

    sizes = {
        "baseline": (tokens, 1),
        "10 x the tokens": (10 * tokens, 1),
        "10 x the layers": (tokens, 10),
    }
    field = {name: Rival(partial(stack, *size)) for name, size in sizes.items()}
    yield Case(f"one FP8 LayerNormMLP, {tokens} tokens, hidden {hidden}", field)


def decode(machine: Machine) -> Iterator[Case]:
    """Against BF16, whatever trains faster. Several copies take turns, so none stays in cache."""
    ((width, outputs),) = shapes(machine, [(4096, 11008)], [(4096, 11008)])
    first = nn.Linear(width, outputs, False, dtype=torch.bfloat16)
    stock = nn.ModuleList(copy.deepcopy(first) for _ in range(8))
    stored: dict[str, Any] = {"BF16": lambda: stock}
    for name in ("current", "row", "block", "mx"):
        model = te.freeze(copy.deepcopy(stock), RECIPES[name])
        if name in ("row", "block"):
            # As in published checkpoints, the scales are not powers of two.
            scales = {key: 0.9 * scale for key, scale in model.named_buffers()}
            model.load_state_dict(model.state_dict() | scales)
        stored[f"frozen, {name}"] = partial(_given, model)
    if rivals.installed("torchao"):
        stored["torchao"] = lambda: rivals.torchao_inference(copy.deepcopy(stock))

    def turns(build: Any, tokens: int) -> Work:
        layers, input = itertools.cycle(build()), torch.randn(tokens, width, dtype=torch.bfloat16)
        return torch.no_grad()(lambda: next(layers)(input))

    for tokens in (1, 4, 16):
        field = {
            name: Rival(
                partial(turns, build, tokens),
                width * outputs * (2 if name == "BF16" else 1),
                name == "torchao",
            )
            for name, build in stored.items()
        }
        yield Case(label((tokens, width, outputs)), field, 2 * tokens * width * outputs)


def _new_padding(batch: int, length: int, generator: torch.Generator) -> Tensor:
    """New lengths for every step, as in a real job, so that a plan for each shape would show.

    Each row draws from its own part of the range. About half of every batch is then padding, and
    rivals that have taken different numbers of steps still do like work.
    """
    parts = torch.randperm(batch, generator=generator)
    shares = (parts + torch.rand(batch, generator=generator)) / batch
    return torch.arange(length) >= (1 + shares * (length - 1)).long()[:, None]


def packed(machine: Machine) -> Iterator[Case]:
    ((batch, hidden),) = shapes(machine, [(8, 768)], [(256, 768)])
    bert = {
        "self_attn_mask_type": "padding",
        "output_layernorm": True,
        "apply_residual_connection_post_layernorm": True,
        "params_dtype": machine.dtype,
        "recipe": RECIPES["current"],
    }
    input = torch.randn(batch, 128, hidden, dtype=machine.dtype)

    def stack(format: str) -> Work:
        build = partial(
            transformer_layer_of, hidden, 4 * hidden, 12, te, attn_input_format=format, **bert
        )
        layers = [build().eval() for _ in range(12)]
        generator = torch.Generator().manual_seed(0)

        @torch.no_grad()
        def run() -> object:
            mask = _new_padding(batch, 128, generator).to(machine.device)
            tokens, packing = te.pack(input, mask) if format == "thd" else (input, None)
            options = packing.kwargs if packing else {"attention_mask": mask[:, None, None]}
            for block in layers:
                tokens = block(tokens, **options)
            return te.unpack(tokens, packing) if packing else tokens

        return run

    field = {"padded": Rival(partial(stack, "bshd")), "packed": Rival(partial(stack, "thd"))}
    yield Case(f"12 BERT layers in FP8, {batch} x 128 tokens, about half padding", field)
