"""The names that the source takes from modules whose contents depend on how Python was built.

As a script, it fails if the Python that runs it lacks any of them.
"""

import importlib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODULES = "os|socket|signal|select|resource|mmap|ctypes|fcntl|time|errno"


def names_in(text):
    names = set(re.findall(rf"(?<![\w./\"<])((?:{MODULES})\.[A-Za-z_]\w*)", text))
    for module, listed in re.findall(rf"^\s*from ({MODULES}) import (\([^)]*|.*)", text, re.M):
        names |= {f"{module}.{name}" for name in re.findall(r"[(,]\s*(\w+)", f",{listed}")}
    return names


def used():
    """Each name, with a file that has it."""
    patterns = ("src/**/*.py", "src/**/*.pyx", "plugins/*/anycomm_*/**/*.py", "plugins/*/*/*.pyx")
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    return {
        name: str(file.relative_to(ROOT)) for file in files for name in names_in(file.read_text())
    }


def missing():
    importlib.import_module("ctypes.util")
    return {
        name: file
        for name, file in used().items()
        if not hasattr(importlib.import_module(name.partition(".")[0]), name.partition(".")[2])
    }


if __name__ == "__main__":
    sys.exit(f"this Python lacks {absent}" if (absent := missing()) else 0)
