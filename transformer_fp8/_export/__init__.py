"""Checkpoints for serving."""
