"""Turning stock models into FP8 ones, and back."""
