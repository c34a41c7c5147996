"""The memory of a whole training step, stock and at its least. See docs/memory.md.

    python benchmarks/step_memory.py

It counts the bytes of live tensors over two steps. The tensors are fake ones, which hold no memory,
since stock BF16 products are very slow on most CPUs. `--real --tokens 4` runs a short step.
"""

from __future__ import annotations

import argparse
import contextlib
import weakref
from typing import Any

import torch
import transformers
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import transformer_fp8 as te

LLAMA: dict[str, Any] = {
    "vocab_size": 128_000,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "tie_word_embeddings": True,
}
OURS: dict[str, dict[str, bool]] = {
    "optim.AdamW": {"fused_loss": False, "step_in_backward": False},
    "and the fused loss": {"fused_loss": True, "step_in_backward": False},
    "and stepping inside backward": {"fused_loss": True, "step_in_backward": True},
}


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.note(tree_leaves(result))
        return result

    def note(self, values: list[Any]) -> None:
        for value in values:
            # A wrapper has no memory of its own.
            if not isinstance(value, Tensor) or hasattr(value, "dense"):
                continue
            if (storage := value.untyped_storage()) not in self._known:
                self._known.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)

    def _free(self, size: int) -> None:
        self.now -= size


def measure(options: dict[str, bool] | None, length: int) -> tuple[int, int, int]:
    """The parameters, the bytes that are held after backward, and the peak. None means stock."""
    dtype = torch.float32 if options is None else torch.bfloat16
    config = transformers.LlamaConfig(**LLAMA)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    optimizer: torch.optim.Optimizer
    if options is None:
        optimizer = torch.optim.AdamW(model.parameters())
    else:
        te.convert(model, fused_loss=options["fused_loss"])
        optimizer = te.optim.AdamW(model.parameters(), step_in_backward=options["step_in_backward"])
    tokens = torch.randint(LLAMA["vocab_size"], (1, length))
    with LiveBytes() as live:
        live.note(list(model.parameters()))
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16, enabled=options is None):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            held = live.now
            optimizer.step()
            optimizer.zero_grad()
    return model.num_parameters(), held, live.peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--real", action="store_true", help="compute, with real tensors")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error(f"--tokens must be at least 2, not {arguments.tokens}")
    rows = {}
    for name, options in {"stock: FP32 weights, AdamW, BF16 autocast": None, **OURS}.items():
        with contextlib.nullcontext() if arguments.real else FakeTensorMode():
            rows[name] = measure(options, arguments.tokens)
    parameters, _, stock_peak = next(iter(rows.values()))
    print(f"{parameters / 1e6:.0f}M parameters, {arguments.tokens:,} tokens\n")
    print("| | Bytes a parameter | Peak GB | Of stock's |\n|---|---|---|---|")
    for name, (_, held, peak) in rows.items():
        print(f"| {name} | {held / parameters:.3f} | {peak / 1e9:.2f} | {peak / stock_peak:.2f} |")


if __name__ == "__main__":
    main()
