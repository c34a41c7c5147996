"""Attention, and the bookkeeping of which token is where."""
