"""What a container holds, as text, and where two containers first differ."""

import json
from collections.abc import Sequence

Entry = tuple[str, str, str]
"""A leaf's place, which is equal wherever leaves match; its path as written; and what it is."""

EMPTY = "empty"
MISSING = "missing"
MOST_BYTES = 3 << 20
"""Of an outline that is sent to the hub."""
_CUT: Entry = ("...", "", "")


def first_difference(ours: Sequence[Entry], theirs: Sequence[Entry]) -> tuple[str, str, str] | None:
    """A path, and what each has there. It is the first in our order, or else in theirs."""
    is_whole = _CUT not in (*map(tuple, ours[-1:]), *map(tuple, theirs[-1:]))
    for entries, others in ((ours, theirs), (theirs, ours)):
        known = {place: text for place, _, text in others}
        for place, path, text in entries:
            other = known.get(place, MISSING)
            if other == text or (other == MISSING and not is_whole):
                continue
            if other == MISSING and any(each.startswith(place) for each in known):
                if text == EMPTY:  # what it lacks says more
                    continue
                other = "a container"
            return (path, text, other) if entries is ours else (path, other, text)
    return None


def describe_difference(
    ours: Sequence[Entry], theirs: Sequence[Entry], here: str, there: str
) -> str:
    """A line to add to a mismatch; nothing if they don't differ."""
    if (found := first_difference(ours, theirs)) is None:
        return ""
    path, ours_has, theirs_has = found
    return f"\n  first at {path or 'the top'}: {ours_has} {here}, but {theirs_has} {there}"


def bounded(outline: list[Entry]) -> list[Entry]:
    """As much of it as a message to the hub has room for."""
    while len(json.dumps(outline)) > MOST_BYTES:
        outline = [*outline[: (len(outline) - 1) * 3 // 4], _CUT]
    return outline
