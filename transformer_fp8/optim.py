"""An optimizer that needs 6 bytes a parameter, weights and gradients included."""

from transformer_fp8._optim.adamw import AdamW

__all__ = ["AdamW"]

# So that pickles name no private module.
AdamW.__module__ = __name__
