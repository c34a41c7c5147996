"""Standing in for Transformer Engine, when a program asks for that."""
