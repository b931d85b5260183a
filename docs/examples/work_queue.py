"""A work queue: rank 0 gives the next task to whichever worker is ready first.

    anycomm run -n 4 docs/examples/work_queue.py

Rank 1 is slow, so the other workers take most of the tasks.
"""

import time
from collections import Counter

import anycomm

TASKS = 40


def serve(comm):
    tasks, results, done_by = iter(range(TASKS)), {}, Counter()
    workers = set(range(1, comm.size))
    while workers:
        worker = comm.probe(workers)  # sleeps until one of them has sent something
        finished = comm.recv_object(worker)
        results |= finished
        done_by[worker] += len(finished)
        task = next(tasks, None)
        comm.send_object(task, worker)
        if task is None:
            workers.remove(worker)
    print("sum of squares:", sum(results.values()))
    print("tasks by worker:", *(done_by[worker] for worker in range(1, comm.size)))


def work(comm):
    comm.send_object({}, 0)  # ready, with no result yet
    while (task := comm.recv_object(0)) is not None:
        time.sleep(0.5 if comm.rank == 1 else 0.005)
        comm.send_object({task: task**2}, 0)


with anycomm.init(device="cpu") as comm:
    if comm.size < 2:
        raise SystemExit("start at least two ranks: one serves, and the others work")
    serve(comm) if comm.rank == 0 else work(comm)
