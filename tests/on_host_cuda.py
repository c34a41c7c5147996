"""Runs a Python command line with CPU tensors going through the CUDA sources.

python tests/on_host_cuda.py -m transformer_fp8 check
"""

import runpy
import sys

import backends

with backends.host_card(probe=True, accumulator_bits=14):
    if sys.argv[1] == "-m":
        sys.argv = sys.argv[2:]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = sys.argv[1:]
        runpy.run_path(sys.argv[0], run_name="__main__")
