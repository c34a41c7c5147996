"""The benchmarks behind `transformer-fp8 bench`."""
