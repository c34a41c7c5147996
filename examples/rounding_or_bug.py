"""Two FP8 layers miss the same tolerance. One is right and one has a bug: `compare` says which."""

from __future__ import annotations

import torch
from torch import nn

import transformer_fp8 as te


def examine(title: str, reference: nn.Linear, candidate: te.Linear, input: torch.Tensor) -> None:
    with torch.no_grad():
        expected, actual = reference(input), candidate(input)
    print(f"\n== {title} ==")
    print(f"largest difference: {(actual - expected).abs().max():.3f}")
    print(f"allclose(atol=5e-2): {torch.allclose(actual, expected, atol=5e-2)}")
    try:
        te.testing.assert_close(actual, expected, candidate.recipe, reference.in_features)
        print("testing.assert_close: passes")
    except AssertionError as error:
        print(f"testing.assert_close: {error}")
    print(f"\n{te.compare(reference, candidate, input)}")


def main() -> None:
    torch.manual_seed(0)
    reference, input = nn.Linear(16, 16), torch.randn(64, 16)

    # Three bits of mantissa cost about 4% of each output, so the larger ones miss a fixed atol.
    faithful = te.Linear(16, 16, recipe=te.Float8CurrentScaling())
    faithful.load_state_dict(reference.state_dict())
    examine("A faithful copy", reference, faithful, input)

    # This one keeps the random bias that it was built with.
    careless = te.Linear(16, 16, recipe=te.Float8CurrentScaling())
    careless.weight.data.copy_(reference.weight)
    examine("Only the weight was copied", reference, careless, input)


if __name__ == "__main__":
    main()
