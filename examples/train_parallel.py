"""Trains a small GPT in FP8 with tensor, sequence and context parallelism, under FSDP2.

    torchrun --nproc-per-node 4 examples/train_parallel.py --tensor 2 --context 2

Ranks that are left over take other samples. One seed gives the same weights and batches however
the ranks are arranged, so a run on one rank prints the same losses, but for FP8's rounding.
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import transformer_fp8 as te
from transformer_fp8.distributed import clip_grad_norm_, context_indices
from transformer_fp8.utils import baseline_dtype, read_text

WIDTH, HEADS, LENGTH, BATCH = 128, 8, 128, 8


class Gpt(nn.Module):
    def __init__(self, tp_group: Any, cp_group: Any) -> None:
        super().__init__()
        split: dict[str, Any] = {"tp_group": tp_group, "sequence_parallel": True}
        self.embedding = nn.Embedding(256, WIDTH)
        self.rotary = te.RotaryPositionEmbedding(WIDTH // HEADS)
        self.layers = nn.ModuleList(
            te.TransformerLayer(
                WIDTH,
                4 * WIDTH,
                HEADS,
                hidden_dropout=0,
                attention_dropout=0,
                set_parallel_mode=True,
                cp_group=cp_group,
                cp_comm_type="a2a",
                recipe=te.Float8CurrentScaling(),
                **split,
            )
            for _ in range(2)
        )
        # With no recipe it is not in FP8, and with no parallel_mode it is not split.
        self.head = te.LayerNormLinear(WIDTH, 256, **split)

    def forward(self, tokens: Tensor) -> Tensor:
        """`tokens` is this rank's part of [sequence, batch]. The angles are those of all tokens."""
        hidden, angles = self.embedding(tokens), self.rotary(LENGTH)
        for layer in self.layers:
            hidden = layer(hidden, rotary_pos_emb=angles)
        logits: Tensor = self.head(hidden)
        return logits


def parse_arguments(ranks: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    degree: dict[str, Any] = {"type": int, "choices": (1, 2, 4, 8), "default": 1}
    parser.add_argument("--tensor", **degree, help="ranks that split weights and activations")
    parser.add_argument("--context", **degree, help="ranks that split each sequence")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    together = options.tensor * options.context
    if ranks % together or HEADS % together:
        parser.error(
            f"--tensor times --context is {together}, which must divide the number of ranks "
            f"({ranks}) and of heads ({HEADS})"
        )
    options.data = ranks // together
    if BATCH % options.data:
        parser.error(f"{options.data} replicas cannot share a batch of {BATCH}")
    return options


def start_distributed() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, **({} if "RANK" in os.environ else alone))
    return device


def main() -> None:
    options = parse_arguments(int(os.environ.get("WORLD_SIZE", 1)))
    device = start_distributed()
    shape = (options.data, options.context, options.tensor)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "context", "tensor"))
    tp_group, cp_group = mesh.get_group("tensor"), mesh.get_group("context")
    # Context ranks hold the same weights and other tokens, so to FSDP they are more replicas.
    replicas = init_device_mesh(
        device.type, (shape[0] * shape[1], shape[2]), mesh_dim_names=("replicas", "tensor")
    )["replicas"]

    torch.manual_seed(0)
    model = Gpt(tp_group, cp_group).to(device)
    policy = MixedPrecisionPolicy(baseline_dtype(device), reduce_dtype=torch.float32)
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=replicas, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    text = torch.tensor(list(read_text().encode()))
    places = context_indices(LENGTH, cp_group).chunk(options.tensor)[tp_group.rank()]
    for step in range(1, options.steps + 1):
        starts = torch.randint(len(text) - LENGTH, (BATCH,))
        own = starts.chunk(options.data)[mesh.get_local_rank("data")] + places[:, None]
        logits = model(text[own].to(device)).flatten(0, 1).float()
        loss = nn.functional.cross_entropy(logits, text[own + 1].flatten().to(device))
        # Gradients are summed over the tensor ranks, and averaged over the others.
        (loss / options.tensor).backward()
        # Our layers sum their own. The embedding is PyTorch's, and saw only this rank's tokens.
        embedding_grad: Any = model.embedding.weight.grad
        dist.all_reduce(embedding_grad.to_local(), group=tp_group)
        norm = clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, options.steps) or step % 20 == 0:
            mean = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean.item():.3f}, gradient norm {norm.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
