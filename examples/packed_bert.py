"""A pretrained DistilBERT classifier rebuilt from TransformerLayers and run with no padding."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch
import transformers

import transformer_fp8 as te

SENTENCES = [
    "Wonderful.",
    "The plot drags, the jokes fall flat, and by the second hour I was counting the ceiling tiles.",
    "A warm and funny film that I would gladly see again.",
    "Not worth the ticket.",
    "Wonderful.",
]


def rebuilt(block: Any, config: Any) -> te.TransformerLayer:
    layer = te.TransformerLayer(
        config.dim,
        config.hidden_dim,
        config.n_heads,
        layernorm_epsilon=block.sa_layer_norm.eps,
        activation={"gelu": "gelu_exact"}.get(config.activation, config.activation),
        output_layernorm=True,
        apply_residual_connection_post_layernorm=True,
        self_attn_mask_type="padding",
        attn_input_format="thd",
    )
    sources = {
        "self_attention.qkv.query_": block.attention.q_lin,
        "self_attention.qkv.key_": block.attention.k_lin,
        "self_attention.qkv.value_": block.attention.v_lin,
        "self_attention.proj.": block.attention.out_lin,
        "layernorm_mlp.layer_norm_": block.sa_layer_norm,
        "layernorm_mlp.fc1_": block.ffn.lin1,
        "layernorm_mlp.fc2_": block.ffn.lin2,
        "layernorm.": block.output_layer_norm,
    }
    layer.load_state_dict(
        {
            prefix + k: v
            for prefix, module in sources.items()
            for k, v in module.state_dict().items()
        }
    )
    return layer.eval()


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    stock = transformers.DistilBertForSequenceClassification.from_pretrained(options.model).eval()
    layers = [rebuilt(block, stock.config) for block in stock.distilbert.transformer.layer]
    batch = tokenizer(options.sentences, padding=True, truncation=True, return_tensors="pt")

    def packed(fp8: bool) -> Any:
        hidden, packing = te.pack(
            stock.distilbert.embeddings(batch.input_ids), batch.attention_mask == 0
        )
        with te.fp8_autocast(fp8, fp8_recipe=te.Float8CurrentScaling()):
            for layer in layers:
                hidden = layer(hidden, **packing.kwargs)
        return stock.classifier(stock.pre_classifier(te.unpack(hidden, packing)[:, 0]).relu())

    expected = stock(batch.input_ids, batch.attention_mask).logits
    exact, fp8 = packed(False), packed(True)
    print(f"{batch.attention_mask.sum()} of {batch.input_ids.numel()} tokens are real. Logit gaps:")
    print("   stock   packed      FP8")
    for sentence, *logits in zip(options.sentences, expected, exact, fp8, strict=True):
        print(
            *(f"{row[-1] - row[0]:8.4f}" for row in logits),
            stock.config.id2label[int(logits[2].argmax())],
            ascii(sentence[:50]),
        )
    agree = torch.allclose(exact, expected, atol=1e-4) and torch.equal(
        fp8.argmax(1), expected.argmax(1)
    )
    print("The packed model agrees with the stock one." if agree else "The models disagree.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
