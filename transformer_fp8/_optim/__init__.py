"""The optimizer. Its arithmetic is in csrc/core/adam.h."""
