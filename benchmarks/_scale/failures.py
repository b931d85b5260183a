"""What goes wrong in the simulated job, while rank 0 waits in its first call, a barrier.

Each function plays one failure until every rank has the fault, and gives the ranks at fault.
"""

import random

BARRIER = {"group": 0, "name": "barrier", "number": 0, "text": "call 1 barrier() at train.py:40"}


def _scattered(job):
    """A tenth of the ranks, but not rank 1."""
    return set(random.Random(0).sample(range(2, job.size), job.size // 10))


def _receiving(peer):
    text = f"recv(float32[8], src={peer}) at train.py:71"
    return {"group": 0, "name": "recv", "number": 0, "text": text, "peers": [peer]}


def _time_out(job, reporters, wait_of, silent=()):
    for rank in reporters:
        if wait := wait_of(rank.number):
            rank.send({"t": "timeout", "group": 0, "wait": wait, "seconds": 600})
    query = job.expect("state")["query"]
    for rank in job.ranks:
        if rank.number not in silent:
            wait = wait_of(rank.number)
            last = wait["text"] if wait else "send(float32[8], dst=0) at train.py:31"
            state = {"last": last, "process": f"pid {100_000 + rank.number}", "wait": wait}
            rank.send(
                {"t": "answer", "query": query, "counts": {"0": int(wait is BARRIER)}, **state}
            )
    job.expect("fault")


def _absent(job, absent, reporters, silent=()):
    _time_out(job, reporters, lambda rank: None if rank in absent else BARRIER, silent)
    return absent


def one_absent(job):
    return _absent(job, {job.size // 2}, job.ranks[:1])


def one_silent(job):
    """Its time includes the half second that the hub waits for an answer."""
    return _absent(job, {job.size // 2}, job.ranks[:1], silent={job.size // 2})


def many_absent(job):
    return _absent(job, _scattered(job), job.ranks[:1])


def all_report(job):
    return _absent(job, _scattered(job), job.ranks)


def chain(job):
    last = job.size - 1
    _time_out(job, job.ranks, lambda rank: _receiving(rank + 1) if rank < last else None)
    return set(range(2, job.size))


def cycle(job):
    _time_out(job, job.ranks, lambda rank: _receiving(rank % (job.size - 1) + 1))
    return set(range(1, job.size))


def mismatch(job):
    """Rank 0's barrier differs too."""
    odd = _scattered(job)
    for rank in job.ranks:
        rank.send({"t": "differs", "group": 0, "lane": -1, "number": 0})
    query = job.expect("describe")["query"]
    for rank in job.ranks:
        length = rank.number if rank.number in odd else 1 << 20
        call = {"call": f"all_reduce(float32[{length}], op=sum) at train.py:52", "refusal": None}
        rank.send({"t": "answer", "query": query, "early": True, "signature": length, **call})
    job.expect("fault")
    return {0, *odd}


FAILURES = {
    "timeout, one rank absent": one_absent,
    "timeout, one rank silent": one_silent,
    "timeout, a tenth absent": many_absent,
    "the same, all reporting": all_report,
    "timeout, a chain of waits": chain,
    "timeout, a cycle of waits": cycle,
    "mismatch, a tenth differ": mismatch,
}
