"""Encoders, layers, heads and the normalizer. They know no algorithm."""
