"""Bad arguments. Every rank makes the same mistake, so the communicator must stay usable."""

from collections.abc import Callable

import numpy as np

from anycomm.harness.conformance._calls import Call, Message
from anycomm.harness.conformance._catalog import rule
from anycomm.harness.conformance._trial import Errors, Trial


def _refused(
    t: Trial, calls: dict[str, Callable[[], object]], errors: Errors = (TypeError, ValueError)
) -> None:
    for text, call in calls.items():
        t.raises(errors, text, call)
    t.record.doing = "the calls that follow a refused one"
    Call(t, "all_gather").run()
    if t.size > 1:
        Message(t, 0, 1).run()


@rule("argument.rank")
def rank(t: Trial) -> None:
    """A root or peer that is out of range or no integer is refused, and nothing is sent."""
    comm, x = t.comm, t.array()
    _refused(
        t,
        {
            "broadcast(x, root=size)": lambda: comm.broadcast(x, t.size),
            "reduce(x, root=-1)": lambda: comm.reduce(x, root=-1),
            "gather(x, root=0.0)": lambda: comm.gather(x, 0.0),
            "broadcast_object(1, root=size)": lambda: comm.broadcast_object(1, t.size),
            "send(x, size)": lambda: comm.send(x, t.size),
            "irecv(x, -1)": lambda: comm.irecv(x, -1),
            "recv(x, None)": lambda: comm.recv(x, None),
            "send_object(1, size)": lambda: comm.send_object(1, t.size),
            "exchange([(x, next), (x, size)])": lambda: comm.exchange([(x, t.next), (x, t.size)]),
        },
    )


@rule("argument.array")
def array(t: Trial) -> None:
    """Something that is no array, or has an unsupported dtype, is refused."""
    comm = t.comm
    _refused(
        t,
        {
            "all_gather([1, 2])": lambda: comm.all_gather([1, 2]),
            "all_reduce(None)": lambda: comm.all_reduce(None),
            "all_gather(object[2])": lambda: comm.all_gather(np.array([None, 1])),
            "broadcast(str[2])": lambda: comm.broadcast(np.array(["a", "b"])),
            "all_gather_v(datetime64[2])": lambda: comm.all_gather_v(np.zeros(2, "datetime64[s]")),
            "isend(3.5, next)": lambda: comm.isend(3.5, t.next),
        },
    )


@rule("argument.reduction")
def reduction(t: Trial) -> None:
    """An unknown reduction is refused, as are `avg` of integers and bool, and `prod`, `min` and
    `max` of complex numbers."""
    pairs = [("float32", "mean"), ("int32", "avg"), ("bool", "avg")]
    pairs += [("complex64", name) for name in ("prod", "min", "max")]

    def attempt(dtype: str, name: str) -> Callable[[], object]:
        return lambda: t.comm.all_reduce(t.array((4,), dtype), name)

    calls = {f"all_reduce({d}[4], {r!r})": attempt(d, r) for d, r in pairs if d in t.dtypes}
    _refused(t, calls)


@rule("argument.shape")
def shape(t: Trial) -> None:
    """An input that lacks one row or part for each rank is refused."""
    comm, x = t.comm, t.array((t.size + 1, 2))
    _refused(
        t,
        {
            "all_to_all(float32[size+1,2])": lambda: comm.all_to_all(x),
            "reduce_scatter(float32[size+1,2])": lambda: comm.reduce_scatter(x),
            "all_to_all(float32[])": lambda: comm.all_to_all(t.array(())),
            "all_to_all_v(size+1 parts)": lambda: comm.all_to_all_v([x] * (t.size + 1)),
        },
    )


@rule("argument.out")
def out(t: Trial) -> None:
    """An `out` of the wrong shape or dtype is refused, and is not written."""
    comm, x = t.comm, t.array((2, 3))
    longer, turned = t.blank((t.size + 1, 2, 3), "float32"), t.blank((3, 2), "float32")
    other = t.blank((t.size, 2, 3), "int32")
    _refused(
        t,
        {
            f"all_gather(float32[2,3], out={longer})": lambda: comm.all_gather(x, out=longer.array),
            f"all_gather(float32[2,3], out={other})": lambda: comm.all_gather(x, out=other.array),
            f"all_reduce(float32[2,3], out={turned})": lambda: comm.all_reduce(x, out=turned.array),
            "all_gather_object(1, out=())": lambda: comm.all_gather_object(1, out=()),
        },
    )
    for guarded in (longer, turned, other):
        t.holds(guarded, "an `out` that was refused")


@rule("argument.overlap")
def overlap(t: Trial) -> None:
    """Any overlap of `x` and `out` beyond the allowed ones raises `ValueError`."""
    t.needs_views()
    comm, flat, rows = t.comm, t.array((4 * t.size + 4,)), t.array((t.size, 4))
    calls: dict[str, Callable[[], object]] = {
        "all_reduce(a[:4], out=a[1:5])": lambda: comm.all_reduce(flat[:4], out=flat[1:5]),
        "all_gather(a[1:5], out=a)": lambda: comm.all_gather(flat[1:5], out=flat[: 4 * t.size]),
        "all_to_all(x, out=x)": lambda: comm.all_to_all(rows, out=rows),
    }
    if t.size > 1:
        calls["all_gather(out[next], out=out)"] = lambda: comm.all_gather(rows[t.next], out=rows)
        calls["reduce_scatter(x, out=x[next])"] = lambda: comm.reduce_scatter(
            rows, out=rows[t.next]
        )
    _refused(t, calls, ValueError)


@rule("argument.read_only")
def read_only(t: Trial) -> None:
    """A read-only destination raises `ValueError`."""
    comm, x, rows = t.comm, np.zeros(4), np.zeros((t.size, 4))
    x.flags.writeable = rows.flags.writeable = False
    calls: dict[str, Callable[[], object]] = {
        "all_reduce(read-only)": lambda: comm.all_reduce(x),
        "all_gather(x, out=read-only)": lambda: comm.all_gather(x, out=rows),
        "exchange(recvs=[read-only])": lambda: comm.exchange([(x, t.next)], [(x, t.previous)]),
    }
    if t.size > 1:
        calls["recv(read-only)"] = lambda: comm.recv(x, t.previous)
    _refused(t, calls, ValueError)


@rule("argument.options")
def options(t: Trial) -> None:
    """A bad `timeout`, `arrays` or color is refused."""
    comm = t.comm
    _refused(
        t,
        {
            "barrier(timeout=-1)": lambda: comm.barrier(timeout=-1),
            "all_gather(x, timeout='soon')": lambda: comm.all_gather(t.array(), timeout="soon"),
            "all_gather_object(1, arrays='?')": lambda: comm.all_gather_object(1, arrays="?"),
            "split(1.5)": lambda: comm.split(1.5),
        },
    )
