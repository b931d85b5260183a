"""Arrays that may not be written, or that mean more than their buffer. One job runs every case."""

import array
import ctypes

import numpy as np
import pytest

import ranks
from shared_job import SHM_THEN_SLOW, Cases, assert_passed

case = Cases()


class Exported:
    """Has DLPack with no flags, and whatever else it is given."""

    def __init__(self, values, **attributes):
        self.values = values
        vars(self).update(attributes)

    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


class Flagged(Exported):
    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options, **getattr(self, "options", {}))


class Labelled(np.ndarray):
    label = "means nothing to the values"

    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented


class Frozen(np.ndarray):
    @property
    def __array_interface__(self):
        return forbidding(self.view(np.ndarray))


class Metres(np.ndarray):
    unit = "m"


def forbidding(values):
    return values.__array_interface__ | {"data": (values.ctypes.data, True)}


def locked(values):
    view = values[:]
    view.flags.writeable = False
    return view


def writes(comm, x, like):
    """Each way to have `x` written on every rank. `like` is a plain array of its shape."""
    peer, rows = 1 - comm.rank, np.stack([like, like])
    return [
        lambda: comm.all_reduce(x),
        lambda: comm.all_reduce(like, out=x, async_op=True),
        lambda: comm.reduce(x, root=comm.rank),
        lambda: comm.broadcast(x, root=peer),
        lambda: comm.scatter(rows, out=x),
        lambda: comm.reduce_scatter(rows, out=x),
        lambda: comm.all_gather(like[0], out=x),
        lambda: comm.gather(like[0], root=comm.rank, out=x),
        lambda: comm.all_to_all(like, out=x),
        lambda: comm.recv(x, peer),
        lambda: comm.irecv(x, peer),
        lambda: comm.exchange([(like, peer)], [(x, peer)]),
    ]


def reads(comm, x, like):
    """Each way to have `x` read, with what it gives where every rank passes `like`'s values."""
    peer = 1 - comm.rank

    def broadcast():
        got = [comm.broadcast(x if comm.rank == r else np.empty_like(like), r) for r in (0, 1)]
        return got[peer]

    def reduce():
        return [comm.reduce(x, "max", r, out=np.empty_like(like)) for r in (0, 1)][comm.rank]

    return [
        (lambda: comm.all_gather(x), np.stack([like, like])),
        (lambda: comm.all_reduce(x, out=np.empty_like(like)), like + like),
        (lambda: comm.reduce_scatter(x), (like + like)[comm.rank]),
        (lambda: comm.all_to_all(x)[peer], like[comm.rank]),
        (lambda: comm.all_gather_v(x)[peer], like),
        (lambda: comm.all_to_all_v([x, x])[peer], like),
        (lambda: comm.exchange([(x, peer)], [(np.empty_like(like), peer)])[0], like),
        (broadcast, like),
        (reduce, like),
    ]


def assert_readable(comm, x, like):
    for call, expected in reads(comm, x, like):
        np.testing.assert_array_equal(call(), expected, strict=True)


def assert_read_only(comm, x, like):
    for call in writes(comm, x, np.zeros_like(like)):
        with pytest.raises(ValueError, match=r"read-only.*pass a writable array"):
            call()
    assert_readable(comm, x, like)


def assert_refused(comm, x, cause):
    like = np.zeros(2)
    for call in [*writes(comm, x, like), *(call for call, _ in reads(comm, x, like)[:-2])]:
        with pytest.raises(TypeError, match=cause):
            call()


@case
def any_interface_may_forbid_a_write(comm):
    values = np.array([1.0, 2.0])
    for x in [
        locked(values),
        memoryview(values).toreadonly(),
        Flagged(locked(values)),
        Flagged(values, options={"copy": True}),
        Flagged(values, __array_interface__=forbidding(values)),
        Flagged(values, __cuda_array_interface__=forbidding(values)),
        Exported(values, __array_interface__=values.__array_interface__ | {"data": bytes(16)}),
        Exported(values, __array__=lambda *_, **__: locked(values)),
        values.view(Frozen),
    ]:
        assert_read_only(comm, x, np.array([1.0, 2.0]))
    assert_read_only(comm, b"ab", np.array([97, 98], "u1"))
    with pytest.raises(ValueError, match="read-only"):
        comm.all_reduce(np.broadcast_arrays(values, np.ones((1, 2)))[0])


@case
def harmless_types_are_read_and_written(comm):
    def values():
        return np.array([[1.0, 2.0], [3.0, 4.0]])

    kinds = (Labelled, np.recarray, np.matrix, np.memmap, np.ma.MaskedArray)
    for x in [
        *(values().view(kind) for kind in kinds),
        np.ma.array(values(), mask=False),
        Exported(values()),
        Exported(values(), unit=None, mask=values().any),
        Flagged(values(), units="dimensionless"),
        (ctypes.c_double * 2 * 2)((1, 2), (3, 4)),
    ]:
        assert_readable(comm, x, values())
        assert comm.all_reduce(x) is x
        assert_readable(comm, x, 2 * values())
    assert comm.all_reduce(array.array("i", [1, 2])).tolist() == [2, 4]


@case
def what_a_buffer_would_lose_is_refused(comm):
    import scipy.sparse

    values = np.array([1.0, 2.0])
    assert_refused(comm, np.ma.array(values, mask=[False, True]), "masked elements")
    assert_refused(comm, values.view(Metres), "the unit m,")
    assert_refused(comm, Exported(values, units="second"), "the unit second")
    assert_refused(comm, values.astype(">f8"), "dtype >f8")
    assert_refused(comm, (ctypes.c_double.__ctype_be__ * 2)(), "dtype >f8")
    assert_refused(comm, np.rec.fromarrays([values, values]), "dtype .* is not supported")
    assert_refused(comm, scipy.sparse.csr_array(np.eye(2)), "expected an array, got csr_array")


@case
def a_destination_may_not_overlap_itself(comm):
    import torch

    expanded = torch.zeros(2, dtype=torch.complex128).expand(2, 2)
    windows = np.lib.stride_tricks.sliding_window_view(np.zeros(3), 2, writeable=True)
    for x in (windows, expanded, expanded.conj(), expanded.conj().imag):
        for call in writes(comm, x, np.zeros((2, 2))):
            with pytest.raises(ValueError, match="share memory"):
                call()


def run_cases(backend):
    return case.run(backend)


# The checks come before the backend, and the conformance suite runs the main ones on each.
@pytest.fixture(scope="module", params=SHM_THEN_SLOW)
def failures(request):
    return ranks.values(run_cases, 2, request.param, deadline=300)


@pytest.mark.parametrize("name", case)
def test_arrays(failures, name):
    assert_passed(name, failures)
