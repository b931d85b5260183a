"""The results of a run, and the files they are written to."""

import contextlib
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

import anycomm
from anycomm.harness.conformance._catalog import area_of

CUT_SHORT = "the run was cut short"


@dataclass(frozen=True)
class Result:
    backend: str
    case: str
    status: Literal["passed", "failed", "skipped"]
    message: str = ""
    seconds: float = 0.0
    rerun: str | None = None


def by_backend(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.backend, []).append(result)
    return groups


def tally(results: Sequence[Result]) -> Counter[str]:
    return Counter(result.status for result in results)


class Record:
    """A run's results so far, and its files.

    Until the run is complete, the files show its next case as failed and the rest as skipped, so
    that no reader takes a run that was cut short for a pass.
    """

    def __init__(
        self,
        plan: Sequence[tuple[str, str]],
        settings: dict[str, Any],
        rerun: Callable[[str, str], str],
        json_file: Path | None,
        junit_file: Path | None,
    ) -> None:
        self.results: list[Result] = []
        self._settings, self._rerun = settings, rerun
        self._json_file, self._junit_file = json_file, junit_file
        self._planned = [Result(*each, "skipped", f"not run: {CUT_SHORT}") for each in plan]
        self._lines = [_line(result) for result in self._planned]

    def add(self, result: Result) -> None:
        self._lines[len(self.results)] = _line(result)
        self.results.append(result)

    def save(self, *, final: bool = False) -> None:
        done, lines = len(self.results), self._lines.copy()
        rest = self._planned[done:]
        if rest:
            place = rest[0].backend, rest[0].case
            rest[0] = Result(*place, "failed", f"not finished: {CUT_SHORT}", 0, self._rerun(*place))
            lines[done] = _line(rest[0])
        if self._json_file:
            head = {"format": "anycomm-check", "version": 1, "anycomm": anycomm.__version__}
            text = json.dumps({**head, "complete": not rest, "settings": self._settings})
            _write(
                self._json_file,
                text[:-1] + ', "results": [\n' + ",\n".join(lines) + "\n]}\n",
                final,
            )
        if self._junit_file and (final or not done):  # too slow to build after every case
            _write(self._junit_file, as_junit(self.results + rest), final)


def _line(result: Result) -> str:
    return json.dumps(vars(result))


def _write(path: Path, text: str, final: bool) -> None:
    """Replace the file in one step. What can't be replaced, such as a pipe, is written once."""
    plain = not path.is_symlink() and (path.is_file() or not path.exists())
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    if plain:
        try:
            draft.write_text(text, "utf-8")
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            draft.replace(path)
            return
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()
    if final:
        path.write_text(text, "utf-8")


def _counts(results: Sequence[Result]) -> dict[str, str]:
    counts = tally(results)
    return {
        "tests": str(len(results)),
        "failures": str(counts["failed"]),
        "errors": "0",
        "skipped": str(counts["skipped"]),
        "time": f"{sum(result.seconds for result in results):.3f}",
    }


def as_junit(results: Sequence[Result]) -> str:
    root = ElementTree.Element("testsuites", _counts(results), name="anycomm check")
    for backend, group in by_backend(results).items():
        suite = ElementTree.SubElement(root, "testsuite", _counts(group), name=backend)
        for result in group:
            place = {"classname": f"{backend}.{area_of(result.case)}", "name": result.case}
            case = ElementTree.SubElement(suite, "testcase", place, time=f"{result.seconds:.3f}")
            text = re.sub(
                r"[\x00-\x08\x0b-\x1f]", "", result.message
            )  # XML has no way to hold them
            if result.status == "skipped":
                ElementTree.SubElement(case, "skipped", message=text)
            elif result.status == "failed":
                failure = ElementTree.SubElement(case, "failure", message=text.partition("\n")[0])
                failure.text = f"{text}\nrerun: {result.rerun}"
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"
