"""Each peer gets a virtual environment of its own, made on first use.

    python benchmarks/environments.py mlagents     prints the path of that environment's Python

ML-Agents' pinned numpy needs Python 3.10 or 3.11, and `users` needs micromamba.
SACNB_PEERS names another folder for the environments.
SACNB_MLAGENTS names a checkout of ML-Agents, which those environments then import in place of 1.1.0.
"""

import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(os.environ.get("SACNB_PEERS") or Path(__file__).parent / ".envs")
TORCH = "torch==2.13.0"
PILLOW = "pillow<13.1"  # ML-Agents cannot decode a camera's PNG with 13.1
PLUGIN_NEEDS = "lazy_loader msgspec numba<0.69 psutil scipy threadpoolctl"  # as in docs/install.md
CHECKOUT_FIRST = (  # a line for a .pth file
    "import os, sys; sys.path[:0] = [root + folder for root in filter(None, [os.environ.get('SACNB_MLAGENTS')]) "
    "for folder in ('/ml-agents', '/ml-agents-envs')]\n"
)
INSTALLS = {
    "mlagents": [
        f"{TORCH} numpy==1.23.5 protobuf==3.20.3 grpcio==1.62.3 h5py<3.12 {PILLOW} pyyaml cattrs<1.7 attrs six "
        "tensorboard<2.17 setuptools<80 cloudpickle filelock onnx==1.15.0 huggingface_hub "
        f"{PLUGIN_NEEDS} onnxruntime pytest hypothesis",
        "--no-deps --ignore-requires-python mlagents==1.1.0 mlagents-envs==1.1.0",
    ],
    "users": [f"{TORCH} mlagents==1.1.0 setuptools<80"],  # unpatched, which takes Python 3.10.1 to 3.10.12
    "baselines": [TORCH, "stable-baselines3 sbx-rl"],
    "rltools": ["rltools[mkl]==2.2.1 gymnasium"],  # it compiles C++ at its first start
}


def python_of(name: str) -> Path:
    home = FOLDER / name
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp = home / "installed.txt"
    recipe = "\n".join(INSTALLS[name])
    if not stamp.exists() or stamp.read_text(encoding="utf-8") != recipe:
        if name == "mlagents" and sys.version_info >= (3, 12):
            sys.exit("ML-Agents needs numpy 1.23, so run this with Python 3.10 or 3.11")
        print(f"Installing {name} into {home}", file=sys.stderr)
        if name == "users":
            create = ["micromamba", "create", "-qy", "-p", home, "-c", "conda-forge", "python=3.10.12", "pip"]
        else:
            create = [sys.executable, "-m", "venv", home]
        subprocess.run(create, check=True, stdout=sys.stderr)
        for arguments in INSTALLS[name]:
            subprocess.run([python, "-m", "pip", "install", "-q", *arguments.split()], check=True, stdout=sys.stderr)
        stamp.write_text(recipe, encoding="utf-8")
    for package in (*home.glob("lib/python3.*/site-packages/mlagents"), *home.glob("Lib/site-packages/mlagents")):
        if not (hook := package.with_name("sacnb_checkout.pth")).exists():
            hook.write_text(CHECKOUT_FIRST, encoding="utf-8")
    return python


if __name__ == "__main__":
    print(python_of(sys.argv[1]))
