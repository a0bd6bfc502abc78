"""The compiled engine: hand-derived gradients as Numba kernels, for networks on vector observations.

Layers record their kernels on a tape once, and each update plays that tape without the interpreter.
`engine.py` registers the engine with `core`. Numba loads only when the engine starts.
"""
