"""FP8 weights as vendors publish them, made with NumPy and ml_dtypes alone."""

from typing import NamedTuple

import numpy as np
import oracle
import torch

WHOLE = 2**30


class Form(NamedTuple):
    block: tuple[int, int]
    dtype: torch.dtype  # of the scales; bytes are exponents
    grain: int | None  # of the input's cast


FORMS = {
    "tensor": Form((WHOLE, WHOLE), torch.bfloat16, None),
    "row": Form((1, WHOLE), torch.float32, oracle.ROW),
    "tile": Form((128, 128), torch.float32, oracle.BLOCK),
    "tile-bf16": Form((128, 128), torch.bfloat16, oracle.BLOCK),
    "tile-e8m0": Form((128, 128), torch.float8_e8m0fnu, oracle.BLOCK),
    "tile-uint8": Form((128, 128), torch.uint8, oracle.BLOCK),
    "block": Form((1, 128), torch.float32, oracle.BLOCK),
    "mx": Form((1, 32), torch.uint8, oracle.MICRO),
}


def publish(weight, name):
    """The bytes, their scales of amax / 448, and in float64 the values that they stand for."""
    (height, width), dtype, _ = FORMS[name]
    values = oracle.array(weight).astype(np.float64)
    rows, cols = np.arange(values.shape[0]) // height, np.arange(values.shape[1]) // width
    amax = np.zeros((rows[-1] + 1, cols[-1] + 1))
    np.maximum.at(amax, np.ix_(rows, cols), np.abs(values))
    if dtype in (torch.uint8, torch.float8_e8m0fnu):
        exponents = np.ceil(np.log2(amax / 448))
        scale, exact = torch.tensor(exponents + 127).to(torch.uint8).view(dtype), 2.0**exponents
    else:
        scale = torch.tensor(amax / 448).to(dtype)
        exact = scale.double().cpu().numpy()
    each = exact[np.ix_(rows, cols)]
    codes = np.clip(values / each, -448, 448).astype(oracle.FP8_TYPE[oracle.E4M3]).view(np.uint8)
    decoded = torch.tensor(oracle.decode(codes, oracle.E4M3) * each)
    data = torch.tensor(codes).view(torch.float8_e4m3fn)
    return data, scale.reshape(()) if name == "tensor" else scale, decoded


def state_of(model, name, suffix="_scale_inv", weights="weight"):
    """The model's state dict, with the matrices whose keys end in `weights` published."""
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for key in [k for k, v in state.items() if k.endswith(weights) and v.dim() == 2]:
        state[key], state[key + suffix], _ = publish(state[key], name)
    return state
