import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import transformer_fp8 as te

config = LlamaConfig(vocab_size=256, hidden_size=128, intermediate_size=384, num_hidden_layers=2)
model = te.convert(AutoModelForCausalLM.from_config(config))
tokens = torch.tensor([list(b"The only change to this model is the call to convert.")])
model(tokens, labels=tokens).loss.backward()
print(te.summary(model))
