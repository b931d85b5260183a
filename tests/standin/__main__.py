"""Runs a command on the stand-in: `python tests/standin [options] COMMAND...`."""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import standin

parser = argparse.ArgumentParser(prog="python tests/standin", description=__doc__)
parser.add_argument("--devices", type=int, default=8)
parser.add_argument("--nccl-version", type=int, default=argparse.SUPPRESS)
for flag in ("--kernels", "--host-visible", "--silent", "--misses-revoke", "--instant"):
    parser.add_argument(flag, action="store_true")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = vars(parser.parse_args())
command = options.pop("command") or parser.error("give a command")
os.execvpe(command[0], command, {**os.environ, **standin.env(**options)})
