"""Fused paths for the norms, MLPs, attention and blocks of other people's models.

A model's own code still runs wherever it can, so that masks, caches and attention backends stay
its own. `families` says where to look, and `probes` and `flow` check what is found there.
"""
