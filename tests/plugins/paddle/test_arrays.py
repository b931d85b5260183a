"""Paddle's tensors in anycomm's calls. One process runs every case."""

import gc
import pickle
import sys
import traceback

import numpy as np
import pytest

import anycomm
import ranks
from anycomm import _arrays
from anycomm._dtypes import DTYPES, numpy_dtype
from anycomm.plugin import Buffer

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def through(comm, x, out):
    return comm.exchange([(x, 0)], [(out, 0)])[0]


def buffer_of(array):
    return Buffer(array.ctypes.data, array.nbytes, owner=array, dtype=array.dtype.name)


@case
def every_dtype_and_shape_keeps_its_bits(paddle, comm):
    for dtype in DTYPES:
        for shape in [(), (0, 3), (2, 3)]:
            values = (np.arange(np.prod(shape)) + 1).astype(numpy_dtype(dtype)).reshape(shape)
            rows = comm.all_gather(_arrays.from_numpy(values, "paddle", "cpu"))
            assert isinstance(rows, paddle.Tensor) and rows.dtype.name == dtype.upper()
            assert list(rows.shape) == [1, *shape]
            assert _arrays.to_numpy(rows).tobytes() == values.tobytes(), (dtype, shape)


@case
def bfloat16_is_not_uint16(paddle, comm):
    x = paddle.to_tensor([1.5, -2.0]).astype("bfloat16")
    assert through(comm, x, np.empty(2, numpy_dtype("bfloat16"))).tolist() == [1.5, -2.0]
    assert comm.all_gather(x).astype("float32").tolist() == [[1.5, -2.0]]


@case
def views_are_read_and_written_in_place(paddle, comm):
    views = [lambda a: a.T, lambda a: a[::-1], lambda a: a[1:, ::2], lambda a: a[2]]
    for view in views:
        expected = np.arange(12, dtype="float32").reshape(3, 4)
        tensor = paddle.to_tensor(expected)
        assert comm.all_gather(view(tensor))[0].tolist() == view(expected).tolist()
        through(comm, -view(expected), view(tensor))
        view(expected)[...] *= -1
        assert tensor.tolist() == expected.tolist()
        _arrays.adapter_of(tensor).assign(view(tensor), paddle.to_tensor(2 * view(expected)))
        view(expected)[...] *= 2
        assert tensor.tolist() == expected.tolist()


@case
def a_parameter_is_written_and_stays_trainable(paddle, comm):
    weight = paddle.create_parameter([2], "float32")
    assert through(comm, np.array([3, 4], "float32"), weight) is weight
    assert comm.all_gather(weight).stop_gradient
    (weight * weight).sum().backward()
    assert weight.grad.tolist() == [6, 8]


@case
def autograd_notices_a_write(paddle, comm):
    x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    saved = x * 1
    loss = (saved * saved).sum()
    before = saved.inplace_version
    comm.all_gather(saved)
    assert saved.inplace_version == before
    through(comm, np.zeros(2, "float32"), saved)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@case
def objects_keep_stop_gradient(paddle, comm):
    sent = [paddle.ones([2]), paddle.create_parameter([2], "float64"), paddle.zeros([0])]
    (got,) = comm.all_gather_object(sent)
    assert [tensor.stop_gradient for tensor in got] == [True, False, True]
    assert [(t.dtype, t.shape) for t in got] == [(t.dtype, t.shape) for t in sent]
    # is_plain counts on this.
    assert (
        type(pickle.loads(pickle.dumps(paddle.create_parameter([1], "float32")))) is paddle.Tensor
    )


@case
def tensors_with_no_dense_memory_are_refused(paddle, comm):
    with pytest.raises(TypeError, match="to_dense"):
        comm.all_gather(paddle.eye(2).to_sparse_coo(2))
    released = paddle.ones([3])
    released._clear_data()
    with pytest.raises(ValueError, match="no memory"):
        comm.all_gather(released)
    nothing = paddle.ones([0])
    nothing._clear_data()
    assert comm.all_gather(nothing).shape == [1, 0]


@case
def a_cpu_build_has_no_devices(paddle, comm):
    adapter = _arrays.adapter_named("paddle")
    assert adapter.device_count("cuda") == 0
    with pytest.raises(ValueError, match="no tensors on cuda:0"):
        adapter.empty((1,), "int8", anycomm.plugin.Device("cuda:0"))


@case
def reductions_work_in_place_or_decline(paddle, comm):
    adapter = _arrays.adapter_named("paddle")
    oracles = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    for dtype in ("int32", "float64", "int16", "uint16", "uint64"):
        for reduction, oracle in oracles.items():
            a, b = np.array([1, 5, 3], dtype), np.array([4, 2, 3], dtype)
            expected, before = oracle(a, b), a.copy()
            done = adapter.reduce(buffer_of(a), buffer_of(b), reduction)
            assert done or dtype not in ("int32", "float64")
            assert a.tolist() == (expected if done else before).tolist()


@case
def wrapping_a_buffer_holds_and_frees_nothing(paddle, comm):
    from anycomm_paddle._tensors import tensor_of

    array = np.arange(9, dtype="uint8")
    references = sys.getrefcount(array)
    theirs = paddle.from_dlpack(array)
    assert tensor_of(buffer_of(array)).data_ptr() == array.ctypes.data
    assert np.from_dlpack(tensor_of(buffer_of(array[:4]))).tolist() == [0, 1, 2, 3]
    assert tensor_of(buffer_of(array[1:].view("int32"))).data_ptr() == array.ctypes.data + 1
    del theirs
    gc.collect()
    assert sys.getrefcount(array) == references


def run_cases():
    import paddle

    failures = {}
    for name, function in CASES.items():
        try:
            with anycomm.init("paddle-gloo") as comm:
                function(paddle, comm)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures():
    return ranks.values(run_cases, 1)[0]


@pytest.mark.parametrize("name", CASES)
def test_tensors(failures, name):
    assert name not in failures, failures[name]
