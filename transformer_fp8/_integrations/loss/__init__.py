"""`convert(model, fused_loss=True)`: a causal model's head and loss as one operator."""
