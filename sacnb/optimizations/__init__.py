"""The catalogue: one file per family. Importing them in this order fixes the order in which they apply."""

# isort: off
from sacnb.optimizations import settings, lean, graphs, threads, images, engines, fast  # noqa: F401
