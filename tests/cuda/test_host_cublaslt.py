"""The host cuBLASLt refuses what the contract forbids. Numbers are the enums of cublasLt.h."""

import ctypes
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_void_p

import backends
import oracle
import pytest
import torch

F32, F16, BF16, E4M3, E5M2 = 0, 2, 14, 28, 29
COMPUTE_32F = 68
TRANSA, EPILOGUE, BIAS, A_SCALE, B_SCALE, D_SCALE, BIAS_TYPE = 3, 7, 8, 17, 18, 20, 26
A_MODE, B_MODE = 31, 32
MX, OUTER, VEC128, BLK128 = 2, 3, 4, 5
M, N, K = 32, 5, 48


def multiply(card=None, **changes):
    """A valid product with some changes. Returns the rule that it broke, or checks its result."""
    library = backends.host_library("host_cuda")
    a, b = (torch.randint(-3, 4, (rows, K)).float() for rows in (M, N))
    a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e5m2)
    scales, out = torch.tensor([2.0, 0, 0, 0, 0.25]), torch.zeros(N, M)
    given = {
        "a": (E4M3, K, M, K),
        "b": (E5M2, K, N, K),
        "d": (F32, M, N, M),
        "attributes": {},
        "scale_offset": 0,
        "a_offset": 0,
        "workspace": 0,
        "own_c_layout": False,
    } | changes

    def layout(type, *sizes):
        handle = c_void_p()
        library.cublasLtMatrixLayoutCreate(byref(handle), type, *map(c_int64, sizes))
        return handle

    operation = c_void_p()
    library.cublasLtMatmulDescCreate(byref(operation), COMPUTE_32F, F32)
    attributes = {
        TRANSA: c_int32(1),
        A_SCALE: c_void_p(scales.data_ptr() + given["scale_offset"]),
        B_SCALE: c_void_p(scales[4:].data_ptr()),
    } | given["attributes"]
    for name, value in attributes.items():
        size = c_size_t(ctypes.sizeof(value))
        assert library.cublasLtMatmulDescSetAttribute(operation, name, byref(value), size) == 0

    d = layout(*given["d"])
    with backends.host_card(**card or {}) as (settings, _):
        stream = c_void_p(ctypes.addressof(settings))
        status = library["__wrap_cublasLtMatmul"](
            *(stream, operation, byref(c_float(1))),
            *(c_void_p(a8.data_ptr() + given["a_offset"]), layout(*given["a"])),
            *(c_void_p(b8.data_ptr()), layout(*given["b"]), byref(c_float(0))),
            *(c_void_p(out.data_ptr()), layout(*given["d"]) if given["own_c_layout"] else d),
            *(c_void_p(out.data_ptr()), d, None, c_void_p(given["workspace"]), c_size_t(0), stream),
        )
    if status == 0:
        return oracle.assert_product(out, b.double() / 4, a.double().t() * 2)
    library.host_last_refusal.restype = ctypes.c_char_p
    return library.host_last_refusal().decode()


def test_it_computes_the_column_major_product():
    assert multiply() is None
    assert multiply({"cublas_version": 120901}, own_c_layout=True) is None


FP32_BIAS = {EPILOGUE: c_int32(4), BIAS: c_void_p(4096), BIAS_TYPE: c_int32(F32)}


def modes(a, b, **card):
    return {"attributes": {A_MODE: c_int32(a), B_MODE: c_int32(b)}, "card": card}


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"card": {"arch": 80}}, "sm_89"),
        ({"attributes": {TRANSA: c_int32(0)}}, "TN"),
        ({"a": (E5M2, K, M, K)}, "E5M2"),
        ({"a": (BF16, K, M, K)}, "must be FP8"),
        ({"a": (E4M3, 40, M, 40), "b": (E5M2, 40, N, 40)}, "16 bytes"),
        ({"a": (E4M3, K, 28, K), "d": (F16, 28, N, 28)}, "16 bytes"),
        ({"a": (E4M3, K, M, 32)}, "cover its rows"),
        ({"d": (F32, 16, N, 16)}, "sizes must agree"),
        ({"b": (E5M2, K, 0, K), "d": (F32, M, 0, M)}, "empty"),
        ({"attributes": FP32_BIAS}, "otherwise BF16"),
        ({"attributes": {EPILOGUE: c_int32(32)}}, "epilogues"),
        ({"attributes": {D_SCALE: c_void_p(4096)}}, "FP8 output"),
        (modes(OUTER, 0), "both operands"),
        (modes(OUTER, OUTER, arch=100), "sm_90"),
        (modes(VEC128, VEC128, cublas_version=120804), "12.9"),
        (modes(BLK128, BLK128), "not block with block"),
        (modes(BLK128, VEC128), "multiples of 8"),
        (modes(MX, MX), "Blackwell"),
        (modes(MX, MX, arch=100, cublas_version=120803), "confuses"),
        (modes(MX, MX, arch=100), "whole blocks"),
        ({"scale_offset": 4}, "scales must be aligned"),
        ({"a_offset": 8}, "aligned to 16"),
        ({"workspace": 4096 + 128}, "256"),
        ({"own_c_layout": True}, "one layout object"),
    ],
)
def test_it_refuses(changes, rule):
    assert rule in multiply(**changes)
