"""The NCCL backends against the libraries called directly, on this host's GPUs.

    python benchmarks/gpu.py [--backend cupy-nccl] [--only host,whole] [--json FILE]

The sides of a row are timed by turns, in the same rounds and on the same arrays. A time is the
slowest rank's, and a figure is the median over the rounds, with its 95% interval. With no GPU, the
sections that measure only the host run on the stand-in, whose libraries then do nothing.
"""

import argparse
import ctypes
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from _gpu import measure, table

import anycomm
from anycomm._launch import spawn
from anycomm.harness.bench._rounds import Effort
from anycomm.harness.conformance import _cuda
from anycomm.plugin._registry import registry, why_unavailable

HOST_ONLY = ["frames", "host"]
SIMULATED = "simulated: CUDA and NCCL are the stand-in's, so only anycomm's own cost is real"
SHARED = (
    "ranks share a GPU: it runs them by turns and NCCL uses sockets, so whole times are far longer "
    "than between GPUs, and hide a small overhead"
)


def count_gpus() -> int:
    count = ctypes.c_int()
    try:
        _cuda.call("cuInit", 0)
        _cuda.call("cuDeviceGetCount", ctypes.byref(count))
    except (OSError, RuntimeError):
        return 0
    return count.value


def available_backends() -> list[str]:
    entries = (entry for entry in registry().backends if entry.info)
    on_gpu = (entry for entry in entries if tuple(entry.info.memory) == ("cuda",))
    return [entry.name for entry in on_gpu if not why_unavailable(entry)]


def save(path: Path, document: dict[str, Any]) -> None:
    """In one step, so that a run that is cut short leaves a whole file."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(json.dumps(document) + "\n")
    draft.replace(path)


def be_a_rank(options: argparse.Namespace) -> None:
    document = json.loads(options.json.read_text())
    effort = Effort(options.seconds, document["rounds"])
    with (
        anycomm.init("shm", device="cpu", timeout=120) as control,
        anycomm.init(options.rank_of, device="cuda", timeout=60) as comm,
    ):
        bench = measure.Bench(comm, control, effort, options.largest, document["shared"])
        for section in options.only:
            if comm.rank == 0:
                print(f"{comm.backend}: {table.heading(section)}", flush=True)
            for row in measure.SECTIONS[section](bench):
                if comm.rank == 0:
                    document["rows"].append({"backend": comm.backend, **table.judged(section, row)})
                    save(options.json, document)
                    print(table.line(document["rows"][-1]), flush=True)


def lead(options: argparse.Namespace, file: Path) -> int:
    gpus, env = count_gpus(), {}
    simulated = not gpus or "STANDIN_BUILD" in os.environ
    if not gpus:
        sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
        import standin

        env = standin.env(instant=True)
    ranks = options.n or (2 if simulated else max(2, gpus))
    shared = 0 < gpus < ranks
    env |= {"ANYCOMM_SHARE_GPU": "1"} if shared else {}
    backends = options.backend or (["cupy-nccl"] if simulated else available_backends())
    if not backends:
        print("no NCCL backend is available; `anycomm backends` says why", file=sys.stderr)
        return 2
    only = options.only or (HOST_ONLY if simulated else list(measure.SECTIONS))
    notes = [SIMULATED] * simulated + [SHARED] * shared
    rounds = options.rounds or (11 if shared else 21)
    about = {"ranks": ranks, "gpus": gpus, "rounds": rounds, "shared": shared}
    about |= {"simulated": simulated, "notes": notes}
    head = {"format": "anycomm-gpu-benchmark", "version": 1, "complete": False}
    save(file, {**head, **about, "rows": []})
    print(f"{ranks} ranks, {rounds} rounds", *notes, sep="\n", flush=True)
    failed = []
    for backend in backends:
        words = ["--only", ",".join(only), "--json", str(file), "--rank-of", backend]
        if spawn.run([sys.executable, *sys.argv, *words], ranks, mpi=False, env=env):
            failed.append(backend)
    save(file, json.loads(file.read_text()) | {"complete": not failed})
    if failed:
        print(f"failed to run: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


def main() -> int:
    def names(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", type=names, metavar="A,B", help="by default, all available")
    parser.add_argument("--only", type=names, metavar="A,B", help=", ".join(measure.SECTIONS))
    parser.add_argument("-n", type=int, help="ranks; by default one for each GPU, and at least 2")
    parser.add_argument("--rounds", type=int, help="turns of each side; 21, or 11 on a shared GPU")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each side, if that will do")
    parser.add_argument("--largest", type=int, default=64, metavar="MIB", help="of whole times")
    parser.add_argument("--json", type=Path, metavar="FILE", help="saved after every row")
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.only or ()) - set(measure.SECTIONS):
        parser.error(f"--only takes {', '.join(measure.SECTIONS)}, not {min(unknown)!r}")
    if options.largest < 1 or (options.rounds is not None and options.rounds < 1):
        parser.error("--rounds and --largest must be at least 1")
    if not 0 < options.seconds < 3600:
        parser.error("--seconds must be between 0 and 3600")
    if options.n is not None and options.n < 2:
        parser.error("-n must be at least 2")
    if options.json and (options.json.is_dir() or not os.access(options.json.parent, os.W_OK)):
        parser.error(f"can't write {options.json}")
    if options.rank_of:
        be_a_rank(options)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        return lead(options, options.json or Path(folder, "results.json"))


if __name__ == "__main__":
    sys.exit(main())
