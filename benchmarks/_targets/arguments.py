"""Values on the benchmarks' command lines."""

import argparse
from collections.abc import Iterable

from anycomm.harness.bench._sizes import parse_size


def words(text: str) -> list[str]:
    return text.split(",")


def size(text: str) -> int:
    return parse_size(text, "a size")


def sizes(text: str) -> list[int]:
    return [0 if word == "0" else size(word) for word in words(text)]


def counts(text: str) -> list[int]:
    return [int(word) for word in words(text)]


def refuse_unknown(
    parser: argparse.ArgumentParser, kind: str, asked: Iterable[str], known: Iterable[str]
) -> None:
    if unknown := set(asked) - set(known):
        parser.error(f"there is no {kind} {min(unknown)}; choose from {', '.join(known)}")
