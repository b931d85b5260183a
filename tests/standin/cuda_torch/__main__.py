"""Runs Python with torch's CUDA build, on the stand-in: `python tests/standin/cuda_torch ARGS`."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from standin import cuda_torch

environment = {**os.environ, **cuda_torch.env(kernels=True)}
os.execve(cuda_torch.PYTHON, [cuda_torch.PYTHON, *sys.argv[1:]], environment)
