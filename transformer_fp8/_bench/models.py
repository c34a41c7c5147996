"""Cases for whole Hugging Face models."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import transformer_fp8 as te
from transformer_fp8._bench import rivals
from transformer_fp8._bench.harness import Case, Machine, Rival, Work
from transformer_fp8._bench.layers import shapes
from transformer_fp8._bench.recipes import RECIPES
from transformer_fp8._estimate.hugging_face import with_lora

Prepare = Callable[[Any], Any]
_WORDS = 1024
_LORA_RANK = 16


def lora(model: Any) -> Any:
    return with_lora(model, _LORA_RANK)


def llama(hidden: int, ffn: int, groups: int, layers: int, words: int, dtype: torch.dtype) -> Any:
    """`groups` query heads share each key head."""
    import transformers

    heads = max(groups, hidden // 128)
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=hidden,
        intermediate_size=ffn,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // groups,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def _as_is(model: Any) -> Any:
    return model


def _conversions() -> dict[str, Prepare]:
    return {
        "convert(model)": te.convert,
        "convert, delayed": partial(te.convert, recipe=RECIPES["delayed"]),
        "fuse=False": partial(te.convert, fuse=False),
    }


def _two_blocks(machine: Machine) -> tuple[Any, int, int]:
    """A model, its tokens and its width. On a GPU the blocks are those of Llama-3-8B.

    A small vocabulary keeps the time in the blocks.
    """
    ((count, hidden),) = shapes(machine, [(1024, 1024)], [(8192, 4096)])
    return llama(hidden, hidden * 7 // 2, 4, 2, _WORDS, machine.dtype), count, hidden


def _flops(model: Any, count: int, products: int) -> int:
    """A weight takes part in three products, or in two if it does not train."""
    weights = sum(p.numel() for p in model.parameters()) - _WORDS * model.config.hidden_size
    return 2 * count * (products * weights + 6 * count * model.config.hidden_size)


def training(machine: Machine) -> Iterator[Case]:
    stock, count, hidden = _two_blocks(machine)
    tokens = torch.randint(_WORDS, (1, count))

    def step(adapt: Prepare, prepare: Prepare) -> Work:
        model = prepare(adapt(copy.deepcopy(stock)))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-6, fused=True)

        def run() -> None:
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    ways = {"baseline": _as_is} | _conversions()
    field = {name: Rival(partial(step, _as_is, prepare)) for name, prepare in ways.items()}
    if rivals.installed("torchao"):
        for name in ("eager",) if machine.is_cpu else ("eager", "compiled"):
            prepare = partial(rivals.torchao_training, compiled=name == "compiled")
            field[f"torchao {name}"] = Rival(partial(step, _as_is, prepare), foreign=True)
    title = f"two Llama blocks and AdamW, hidden {hidden}, {count} tokens"
    yield Case(title, field, _flops(stock, count, 3))

    if rivals.installed("peft"):
        ways = {"PEFT": _as_is} | _conversions()
        field = {name: Rival(partial(step, lora, prepare)) for name, prepare in ways.items()}
        yield Case(f"LoRA on {title}", field, _flops(stock, count, 2))


def blocks(machine: Machine) -> Iterator[Case]:
    """Forward and backward, with no embedding, head or optimizer."""
    whole, count, hidden = _two_blocks(machine)
    stock = whole.model
    stock.embed_tokens.requires_grad_(False)
    input, grad = (torch.randn(1, count, hidden, dtype=machine.dtype) for _ in range(2))

    def step(adapt: Prepare, prepare: Prepare) -> Work:
        model = prepare(adapt(copy.deepcopy(stock)))
        return rivals.step(model, input, grad, lambda x: model(inputs_embeds=x, use_cache=False)[0])

    def field(name: str, adapt: Prepare) -> dict[str, Rival]:
        return {
            f"{name} eager": Rival(partial(step, adapt, _as_is)),
            f"{name} compiled": Rival(partial(step, adapt, rivals.compile_blocks), foreign=True),
            **{way: Rival(partial(step, adapt, how)) for way, how in _conversions().items()},
        }

    title = f"two Llama 3 blocks, hidden {hidden}, {count} tokens"
    yield Case(title, field("stock", _as_is), _flops(stock, count, 3))
    if rivals.installed("peft"):
        yield Case(f"LoRA on {title}", field("PEFT", lora), _flops(stock, count, 2))


def generate(machine: Machine) -> Iterator[Case]:
    """From one token, since stock BF16 would spend a CPU's time on a longer prompt."""
    sizes = [(2048, 5632, 32000)]
    ((hidden, ffn, words),) = shapes(machine, sizes, sizes)
    stock, count = llama(hidden, ffn, 8, 22, words, torch.bfloat16).eval(), 4
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}

    def decoding(prepare: Any) -> Work:
        return partial(prepare().generate, torch.tensor([[5]]), pad_token_id=0, **options)

    blocks, head = sum(p.numel() for p in stock.model.layers.parameters()), words * hidden
    fp8 = count * (blocks + 2 * head)
    field = {
        "BF16": Rival(partial(decoding, lambda: stock), 2 * count * (blocks + head)),
        "frozen": Rival(partial(decoding, lambda: te.freeze(copy.deepcopy(stock))), fp8),
    }
    if rivals.installed("torchao"):
        build = partial(decoding, lambda: rivals.torchao_inference(copy.deepcopy(stock)))
        field["torchao"] = Rival(build, fp8, foreign=True)
    yield Case(f"{count} tokens from a Llama of {(blocks + 2 * head) / 1e9:.2g}B parameters", field)
