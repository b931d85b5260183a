"""The results of a run, and the files they are written to."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal
from xml.etree import ElementTree

import anycomm
from anycomm.harness.conformance._catalog import area_of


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


def as_json(results: Sequence[Result], settings: dict[str, Any]) -> str:
    document = {
        "format": "anycomm-check",
        "version": 1,
        "anycomm": anycomm.__version__,
        "settings": settings,
        "results": [dataclasses.asdict(result) for result in results],
    }
    return json.dumps(document, indent=1) + "\n"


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
