"""Names each rank's process, so that a fault in one job reaches the others that the process is in.

A process is named after the first job that it joined and its rank there. In that job, and in later
ones of the same ranks, all gather one value, where random names would make the hub send each rank
every name.
"""

import json

from anycomm._runtime import process
from anycomm._runtime.group import Group

_first_jobs: dict[str, tuple[str, int]] = {}  # by `process.identity()`, which a fork changes


def gather(group: Group, job_name: str) -> list[str]:
    """Collective over a new job. `job_name` is the same on its ranks, and no other job's."""
    name, rank = _first_jobs.setdefault(process.identity(), (job_name, group.rank))
    texts = group.gather(json.dumps([name, rank - group.rank]))
    values = {text: json.loads(text) for text in set(texts)}
    return [f"{values[text][0]}/{values[text][1] + rank}" for rank, text in enumerate(texts)]
