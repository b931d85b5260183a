"""Evaluate a classifier on shards of unequal size, with no padding and no sample counted twice.

    anycomm run -n 3 docs/examples/sharded_evaluation.py

It prints the same on any number of ranks.
"""

import numpy as np

import anycomm

SAMPLES = 103
random = np.random.default_rng(0)
FEATURES = random.standard_normal((SAMPLES, 8))
WEIGHTS = random.standard_normal((8, 4))
LABELS = (FEATURES @ WEIGHTS + random.standard_normal((SAMPLES, 4))).argmax(1)

with anycomm.init(device="cpu") as comm:
    shard = np.array_split(np.arange(SAMPLES), comm.size)[comm.rank]
    predicted = (FEATURES[shard] @ WEIGHTS).argmax(1)
    wrong = shard[predicted != LABELS[shard]]

    # Arrays of different lengths, a sum, and objects of different sizes.
    predictions = np.concatenate(comm.all_gather_v(predicted))
    correct = comm.all_reduce(np.array(len(shard) - len(wrong)))
    mistakes = comm.gather_object([{"sample": int(n), "label": int(LABELS[n])} for n in wrong])

    if comm.rank == 0:
        print(f"correct: {correct} of {len(predictions)}")
        print("predictions:", "".join(map(str, predictions)))
        print("mistakes:", *(mistake["sample"] for part in mistakes for mistake in part))
