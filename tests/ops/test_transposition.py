import numpy as np
import oracle
import pytest
import torch

from transformer_fp8._core.extension import ops


def assert_transposed(bytes):
    result = ops.transpose_bytes(bytes)
    assert result.is_contiguous()
    expected = oracle.padded(bytes.cpu().numpy().T)
    np.testing.assert_array_equal(result.cpu().numpy(), expected, strict=True)


@pytest.mark.parametrize(
    "shape", [(0, 5), (5, 0), (1, 1), (1, 300), (300, 1), (16, 16), (128, 256), (131, 275)], ids=str
)
def test_bytes_are_transposed_and_padded_with_zeros(every_backend, shape):
    assert_transposed(torch.randint(1, 256, shape, dtype=torch.uint8))


@pytest.mark.parametrize("layout", ["transposed", "strided", "misaligned", "expanded"])
def test_any_layout_is_read(every_backend, layout):
    assert_transposed(oracle.laid_out(torch.randint(256, (37, 144), dtype=torch.uint8), layout))


@pytest.mark.parametrize("first_col", [0, 3, 16])
def test_a_slice_takes_none_of_its_neighbours_into_the_padding(every_backend, first_col):
    whole = torch.randint(1, 256, (150, 192), dtype=torch.uint8)
    assert_transposed(whole[2:139, first_col : first_col + 133])


def test_opcheck():
    bytes = torch.randint(256, (5, 20), dtype=torch.uint8)
    assert set(torch.library.opcheck(ops.transpose_bytes.default, (bytes,)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("bytes", "message"),
    [(torch.zeros(4, 4), "float32"), (torch.zeros(2, 3, 4, dtype=torch.uint8), r"\[2, 3, 4\]")],
)
def test_a_bad_argument_is_named(bytes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.transpose_bytes(bytes)
