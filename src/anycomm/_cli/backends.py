"""`anycomm backends`."""

import contextlib
import json
from importlib import metadata
from typing import Annotated, Any

import typer

from anycomm._launch.detect import LaunchError, detect
from anycomm.plugin._hooks import BackendInfo
from anycomm.plugin._registry import Entry, registry, why_unavailable


def backends(
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List the backends: which are usable here, and the fix for the rest."""
    with contextlib.suppress(LaunchError):
        if detect(timeout=None).rank != 0:
            return
    rows = sorted(map(_describe, registry().backends), key=lambda row: not row["available"])
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        _show(rows)


def _describe(entry: Entry[BackendInfo]) -> dict[str, Any]:
    reason, info = why_unavailable(entry), entry.info
    versions = {}
    for name in info.distributions if info else ():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "name": entry.name,
        "available": not reason,
        "reason": reason or None,
        "memory": list(info.memory) if info else [],
        "reach": ("one host" if info.one_host else "cluster") if info else None,
        "distribution": entry.distribution,
        "versions": versions,
    }


def _show(rows: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(highlight=False)
    table = Table("backend", "usable", "memory", "reach", "from", box=None, pad_edge=False)
    for row in rows:
        versions = ", ".join(f"{name} {version}" for name, version in row["versions"].items())
        table.add_row(
            Text(row["name"]),
            Text("yes", "green") if row["available"] else Text("no", "red"),
            Text(", ".join(row["memory"])),
            row["reach"],
            Text(versions or row["distribution"]),
        )
    console.print(table)
    if reasons := [f"{row['name']}: {row['reason']}" for row in rows if row["reason"]]:
        print("", *reasons, sep="\n")  # unwrapped, so that a command in one can be copied
