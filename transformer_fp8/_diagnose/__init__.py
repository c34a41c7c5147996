"""Telling rounding from a bug."""
