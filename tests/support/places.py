"""The folders that tests read from."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FORMATS = ROOT / "tests" / "formats"
SHARED = ROOT.parent / "shared"  # public files, which a checkout need not have
PRETEND_GPU = ROOT / "tests" / "support" / "pretend_gpu.py"
