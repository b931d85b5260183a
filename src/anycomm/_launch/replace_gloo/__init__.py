"""Has each Python process of a job put anycomm in Gloo's place, if it ever imports torch."""

import os

SWITCH = "ANYCOMM_REPLACE_GLOO"


def is_asked_for() -> bool:
    return os.environ.get(SWITCH, "") not in ("", "0")


def variables() -> dict[str, str]:
    """Python starts by importing the `sitecustomize` of this folder."""
    paths = filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])
    value = os.environ[SWITCH] if is_asked_for() else "1"
    return {SWITCH: value, "PYTHONPATH": os.pathsep.join(paths)}
