"""The compiled engine: hand-derived gradients as Numba kernels.

Layers record their kernel calls on a tape once, and each update plays that tape without the interpreter. A batch can be
split into lanes: slices of its rows that run on separate threads. Numba loads only when the engine starts.
"""
