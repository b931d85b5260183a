"""Data-parallel training in JAX: each rank takes a shard of the batch, and one call averages.

    anycomm run -n 2 docs/examples/jax_data_parallel.py

Rank 0 then trains alone on the whole batches, and checks that it gets the same weights.
"""

import jax
import jax.numpy as jnp
import numpy as np

import anycomm

STEPS, BATCH, RATE = 30, 24, 0.1
random = np.random.default_rng(0)
FEATURES = random.standard_normal((STEPS, BATCH, 8), np.float32)
TARGETS = np.tanh(FEATURES @ random.standard_normal((8, 2), np.float32))


def initial(seed):
    draw = np.random.default_rng(seed).standard_normal
    shapes = {"hidden": (8, 32), "head": (32, 2)}
    return {
        name: {"w": jnp.asarray(0.3 * draw(shape, np.float32)), "b": jnp.zeros(shape[1])}
        for name, shape in shapes.items()
    }


@jax.jit
@jax.value_and_grad
def loss_and_gradients(weights, x, y):
    hidden = jnp.tanh(x @ weights["hidden"]["w"] + weights["hidden"]["b"])
    return jnp.mean((hidden @ weights["head"]["w"] + weights["head"]["b"] - y) ** 2)


@jax.jit
def updated(weights, gradients):
    return jax.tree.map(lambda w, g: w - RATE * g, weights, gradients)


def train(weights, shard, average):
    losses = []
    for x, y in zip(FEATURES, TARGETS, strict=True):
        # Between the two jitted functions, since a call needs values and not tracers.
        loss, gradients = average(loss_and_gradients(weights, x[shard], y[shard]))
        weights = updated(weights, gradients)
        losses.append(float(loss))
    return weights, losses


with anycomm.init(device="cpu") as comm:
    if BATCH % comm.size:
        raise SystemExit(f"the number of ranks must divide {BATCH}")
    start = comm.broadcast(initial(seed=comm.rank))  # new arrays, with rank 0's values
    shard = slice(comm.rank, None, comm.size)
    weights, losses = train(start, shard, lambda tree: comm.all_reduce(tree, "avg"))

    if comm.rank == 0:
        alone, _ = train(initial(seed=0), slice(None), lambda tree: tree)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), weights, alone)
        print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
        print("the weights match a single process")
