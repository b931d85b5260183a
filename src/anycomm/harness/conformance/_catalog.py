"""The rules, and the cases that check them."""

import importlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

Body = TypeVar("Body", bound=Callable[..., None])

AREAS = (
    "basics",
    "move",
    "reduce",
    "message",
    "size",
    "array",
    "strided",
    "out",
    "uneven",
    "object",
    "container",
    "async",
    "first",
    "unchecked",
    "split",
    "framework",
    "device",
    "overlap",
    "capture",
    "memory",
    "program",
    "argument",
    "connect",
    "failure",
    "rebuild",
    "huge",
)
_MODULES = (
    "collectives",
    "messages",
    "arrays",
    "objects",
    "containers",
    "first_ready",
    "overlap",
    "groups",
    "frameworks",
    "streams",
    "graphs",
    "programs",
    "arguments",
    "failures",
    "membership",
    "huge",
)


@dataclass(frozen=True)
class Rule:
    id: str
    text: str
    body: Callable[..., None]
    variants: tuple[str, ...]
    per_framework: bool
    ranks: int
    check: bool | None
    ends_comm: bool
    host_order: bool
    device: bool
    streams: bool
    supervised: bool
    kills: bool


class Case(NamedTuple):
    id: str
    rule: Rule
    arguments: tuple[str, ...]


_RULES: list[Rule] = []


def rule(
    id: str,
    variants: Iterable[str] = (),
    *,
    per_framework: bool = False,
    ranks: int = 1,
    check: bool | None = None,
    ends_comm: bool = False,
    host_order: bool = False,
    device: bool = False,
    streams: bool = False,
    supervised: bool = False,
    kills: bool = False,
) -> Callable[[Body], Body]:
    """Declare `body(context[, variant])`, whose docstring is the rule. Each variant is one case.

    The case needs at least `ranks` ranks, and runs on a communicator made with `check`. `ends_comm`
    says that it breaks or closes that communicator. `host_order` says that it needs posted work to
    progress independently, so it is skipped on stream-ordered backends such as NCCL. `device`
    says that it needs arrays on a device, and `streams` a stream-ordered backend too; `supervised`
    needs one of the NCCL backends, since plugin API 1 has no way to offer the same. With `kills`,
    a rank dies in it, and new ranks run the next case.
    """

    def declare(body: Body) -> Body:
        text = " ".join((inspect.getdoc(body) or "").split())
        ordered = streams or supervised
        traits = ends_comm, host_order, device or ordered, ordered, supervised, kills
        _RULES.append(Rule(id, text, body, tuple(variants), per_framework, ranks, check, *traits))
        return body

    return declare


def area_of(id: str) -> str:
    return id.partition(".")[0]


def rules() -> list[Rule]:
    for name in _MODULES:
        importlib.import_module(f"{__package__}._cases.{name}")
    return sorted(_RULES, key=lambda rule: AREAS.index(area_of(rule.id)))


def cases(frameworks: Sequence[str]) -> list[Case]:
    found = []
    for rule in rules():
        variants = frameworks if rule.per_framework else rule.variants
        found += [Case(f"{rule.id}.{variant}", rule, (variant,)) for variant in variants]
        if not (rule.per_framework or rule.variants):
            found.append(Case(rule.id, rule, ()))
    return found


def matching(pattern: str, among: Sequence[Case]) -> list[Case]:
    """The case with that id; else those that match a glob, or contain a plain text."""
    if exact := [case for case in among if case.id == pattern]:
        return exact
    glob = pattern if set(pattern) & set("*?[") else f"*{pattern}*"
    return [case for case in among if fnmatchcase(case.id, glob)]
