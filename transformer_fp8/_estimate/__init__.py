"""What a training step would cost on a card, from a trace on meta tensors."""
