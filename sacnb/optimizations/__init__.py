"""The optimizations, and the variants that combine them. Importing this package fills the catalogue."""

from . import fast, goals, graphs, lean, native, precision, settings, threads

__all__ = ["fast", "goals", "graphs", "lean", "native", "precision", "settings", "threads"]
