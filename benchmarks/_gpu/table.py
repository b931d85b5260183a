"""Turns a row's rounds into a figure and a verdict, and rows into text."""

import operator
from typing import Any

from anycomm.harness.statistics import median, median_interval, paired_ratio

Row = dict[str, Any]

TITLES = {
    "frames": "anycomm's Python frames in a call",
    "host": "host microseconds added to the library's blocking call, 1 KiB",
    "whole": "whole time, as a ratio to the library's call",
    "overlap": "start, compute, wait, as a ratio to the two in series",
    "graph": "graph replay, as a ratio to the same calls made eagerly, 1 KiB",
}
TARGETS = {"frames": 10, "host": 5, "whole": 1.02}


def judged(section: str, row: Row) -> Row:
    """The figure compares the row's first two sides, round by round."""
    if section == "frames":
        value = row["frames"]
        interval: tuple[float, float] | None = value, value
    elif section == "host":
        added = list(map(operator.sub, *row["us"].values()))
        value, interval = median(added), median_interval(added)
    else:
        value, interval = paired_ratio(*list(row["us"].values())[:2])
    target, verdict = TARGETS.get(section), None
    if target is not None:
        low, high = interval or (-float("inf"), float("inf"))
        verdict = "met" if high <= target else "missed" if low > target else "unclear"
    figures = {"value": value, "interval": interval, "target": target, "verdict": verdict}
    return {"section": section, **row, **figures}


def heading(section: str) -> str:
    target = f"; target: at most {TARGETS[section]}" if section in TARGETS else ""
    return f"{TITLES[section]}{target}"


def line(row: Row) -> str:
    digits = {"frames": 1, "host": 2}.get(row["section"], 3)
    interval = ""
    if "us" in row and row["interval"]:
        interval = "(95%: {:.{n}f} to {:.{n}f})".format(*row["interval"], n=digits)
    sides = ", ".join(f"{name} {median(us):.1f} us" for name, us in row.get("us", {}).items())
    if "other_frames" in row:
        sides = f"and {row['other_frames']:.1f} of other modules"
    text = f"  {row['name']:26}{row['value']:8.{digits}f} {interval:26}{row['verdict'] or '':9}"
    return f"{text}{sides}".rstrip()
