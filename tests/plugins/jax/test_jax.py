"""What is particular to JAX's arrays. The conformance suite makes every call on them."""

import numpy as np
import pytest

import anycomm
import ranks
from anycomm.pipeline import Stage
from shared_job import Cases, assert_passed

case = Cases()


@case
def a_pytree_is_reduced_to_new_arrays(comm):
    import jax
    import jax.numpy as jnp

    zeros = jnp.zeros(20_000)
    tree = {"w": jnp.full((2, 3), comm.rank + 1, "bfloat16"), "b": (zeros, zeros + comm.rank)}
    tree["b"] = (zeros, zeros) if comm.rank == 0 else tree["b"]  # one array, on one rank only
    before = jax.tree.map(np.array, tree)
    for got in (comm.all_reduce(tree), comm.all_reduce(tree, async_op=True).wait()):
        assert jax.tree.structure(got) == jax.tree.structure(tree)
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(got))
        assert [float(leaf.mean()) for leaf in jax.tree.leaves(got)] == [0, 1, 3]
        assert got["w"].dtype == "bfloat16"
    jax.tree.map(np.testing.assert_array_equal, tree, before)


@case
def results_outlive_later_calls_and_may_be_donated(comm):
    import jax
    import jax.numpy as jnp

    results = [comm.all_reduce([jnp.full(50_000, n), jnp.full(3, n)]) for n in range(4)]
    assert [[int(leaf[-1]) for leaf in each] for each in results] == [[2 * n] * 2 for n in range(4)]
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(results[1][0])[0] == 3


@case
def a_result_lies_where_its_input_does(comm):
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    first, second = jax.devices()
    free, placed = jax.numpy.ones(4), jax.device_put(np.ones(4, "f4"), second)
    rows = NamedSharding(Mesh([first, second], "rows"), PartitionSpec("rows"))
    sharded = jax.device_put(free, rows)
    got = comm.all_reduce([free, placed, sharded])
    assert [each.committed for each in got] == [False, True, True]
    assert [each.sharding for each in got] == [free.sharding, placed.sharding, rows]
    assert all(each.tolist() == [2] * 4 for each in got)
    assert comm.all_gather(placed).devices() == {second}
    assert comm.all_gather(sharded).shape == (2, 4)


@case
def a_numpy_out_is_written(comm):
    import jax.numpy as jnp

    out = np.empty(2, "f4")
    assert comm.all_reduce(jnp.ones(2), out=out) is out and out.tolist() == [2, 2]


@case
def an_input_is_waited_for(comm):
    import jax

    @jax.jit
    def slowly(x):
        return jax.lax.fori_loop(0, 20, lambda _, total: total @ x + 1, x)[0]

    identity = jax.numpy.eye(256)
    expected = np.array(slowly(identity))
    for call in (comm.all_gather, comm.all_gather_v, comm.all_gather_object):
        np.testing.assert_array_equal(call(slowly(identity)), [expected, expected])


@case
def a_traced_array_is_refused(comm):
    import jax

    for transform in (jax.jit, jax.vmap, jax.jacfwd):
        with pytest.raises(TypeError, match=r"x\['a'\]: .* outside the traced function"):
            transform(lambda x: comm.all_reduce({"a": x}))(jax.numpy.ones(2))


@case
def objects_keep_what_jax_would_lose(comm):
    import jax
    import jax.numpy as jnp

    weak, key = comm.all_gather_object([jnp.asarray(1.0), jax.random.key(3)])[1 - comm.rank]
    assert weak.weak_type and key == jax.random.key(3)
    with pytest.raises(TypeError, match="no dtype float64 unless jax_enable_x64"):
        comm.all_gather_object(np.ones(2), arrays="jax")
    turned = np.arange(6, dtype="f4").reshape(2, 3).T
    got = comm.all_gather_object(turned, arrays="jax")[0]
    assert isinstance(got, jax.Array) and got.tolist() == turned.tolist()


@case
def a_stage_delivers_jax_arrays(comm):
    import jax

    with Stage(comm, arrays="jax") as stage:
        stage.queue_activation({"h": jax.numpy.full(3, comm.rank), "n": 2}, 1 - comm.rank)
        stage.expect_activation(1 - comm.rank)
        stage.run_communication()
    (got,) = stage.activations
    assert isinstance(got["h"], jax.Array) and got["h"].tolist() == [1 - comm.rank] * 3
    assert got["n"] == 2


def run_cases():
    import sys

    with anycomm.init("shm") as comm:
        comm.all_reduce({"a": np.ones(1)})
    assert "jax" not in sys.modules
    return case.run("shm")


@pytest.fixture(scope="module")
def failures():
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    return ranks.values(run_cases, 2, env=env, deadline=300)


@pytest.mark.parametrize("name", case)
def test_jax(failures, name):
    assert_passed(name, failures)
