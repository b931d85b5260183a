"""The points of the whole set: an operation, a form and a size.

A form takes one option from each of the operation's axes. The first option of an axis is its
default, and the defaults together are the plain form.

    blocking     the call returns its result
    async        it gives a work, which is waited for at once
    in-flight    four calls on separate arrays are started, then all are waited for
    in-flight-8  the same with eight
    pending      an irecv is posted, the blocking call is made, then the irecv's message is sent
    out          the result goes to a preallocated `out=`
    new          both sides allocate the result
    in-place     the input and the result share memory
    contiguous   every array is contiguous
    strided      every array passed is a column: every second element of its memory
    root-first   the root is always rank 0
    root-last    the root is always the last rank
    root-each    each rank is the root in turn
    arrays       the object is a small dict that also holds two NumPy arrays
    dict         the object is the small dict alone

Arrays are float32. A size is the bytes of one rank's input, or of the root's in a scatter.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, 40, 1000, 12 * KIB, 100 * KIB, 700 * KIB, 5 * MIB, 16 * MIB)

Form = tuple[str, ...]

_ANY_MODE = ("blocking", "async", "in-flight", "pending")
_BLOCKING = ("blocking", "pending")
_LAYOUT = ("contiguous", "strided")
_ROOT = ("root-first", "root-last", "root-each")
_OBJECT = ("arrays", "dict")

AXES: dict[str, tuple[Form, ...]] = {
    "barrier": (_ANY_MODE,),
    "broadcast": (_ANY_MODE, _LAYOUT, _ROOT),
    "all_gather": (_ANY_MODE, ("out", "in-place", "new"), _LAYOUT),
    "gather": (_ANY_MODE, ("out", "new"), _LAYOUT, _ROOT),
    "scatter": (_ANY_MODE, _LAYOUT, _ROOT),
    "all_to_all": (_ANY_MODE, ("out", "new"), _LAYOUT),
    "all_reduce": ((*_ANY_MODE, "in-flight-8"), ("in-place", "out"), _LAYOUT),
    "reduce": (_ANY_MODE, ("in-place", "out"), _LAYOUT, _ROOT),
    "reduce_scatter": (_ANY_MODE, ("out", "in-place", "new"), _LAYOUT),
    "all_gather_v": (_BLOCKING, _LAYOUT),
    "all_to_all_v": (_BLOCKING, _LAYOUT),
    "gather_scatter": (("blocking",), _LAYOUT),
    # Messages have no tags, so an irecv can stay pending only at the sender of a one-way stream.
    "pingpong": (("blocking",), _LAYOUT),
    "stream": (_BLOCKING, _LAYOUT),
    "isend_irecv": (("async", "in-flight"), _LAYOUT),
    "halo": (("async",), _LAYOUT),
    "exchange": (("blocking", "async", "in-flight"), _LAYOUT),
    "broadcast_object": (_BLOCKING, _ROOT, _OBJECT),
    "all_gather_object": (_BLOCKING, ("new", "out"), _OBJECT),
    "gather_object": (_BLOCKING, _ROOT, _OBJECT),
    "scatter_object": (_BLOCKING, _ROOT, _OBJECT),
    "pingpong_object": (("blocking",), _OBJECT),
    "stream_object": (_BLOCKING, _OBJECT),
    "split_close": (("blocking",),),
}
OPTIONS = tuple(dict.fromkeys(name for axes in AXES.values() for axis in axes for name in axis))


class Point(NamedTuple):
    op: str
    nbytes: int
    """0 where there is no array."""
    form: Form


def form_text(op: str, form: Sequence[str]) -> str:
    """The options that are not defaults."""
    changed = [name for name, axis in zip(form, AXES[op], strict=True) if name != axis[0]]
    return "+".join(changed) or "plain"


def _has_size(op: str, form: Form) -> bool:
    return op not in ("barrier", "split_close") and "dict" not in form


def _standard_forms(op: str) -> Iterator[Form]:
    """The plain form, each change of one option, and an async form that changes every axis.

    An operation on objects has each of these with both objects.
    """
    axes = [axis for axis in AXES[op] if axis != _OBJECT]
    plain = tuple(axis[0] for axis in axes)
    forms = [plain]
    for at, axis in enumerate(axes):
        forms += [(*plain[:at], name, *plain[at + 1 :]) for name in axis[1:]]
    if "async" in axes[0][1:]:
        forms.append(("async", *(axis[-1] for axis in axes[1:])))
    for form in dict.fromkeys(forms):
        yield from [(*form, name) for name in _OBJECT] if _OBJECT in AXES[op] else [form]


def standard() -> list[Point]:
    """The fixed subset on which the targets are judged.

    Each form gets three sizes far apart: those that its operation and its options have had least.
    """
    rotations = [
        sorted(SIZES[(first + step) % len(SIZES)] for step in (0, 3, 6))
        for first in range(len(SIZES))
    ]
    used: Counter[tuple[str, int]] = Counter()
    points = []
    for op in AXES:
        for form in _standard_forms(op):
            sizes = [0]
            if _has_size(op, form):
                names = ("all", op, *form_text(op, form).split("+"))
                uses = [sum(used[key] for key in itertools.product(names, r)) for r in rotations]
                sizes = rotations[uses.index(min(uses))]
                used.update(itertools.product(names, sizes))
            points += [Point(op, nbytes, form) for nbytes in sizes]
    return points


def _matches(op: str, form: Form, wanted: str) -> bool:
    return wanted == form_text(op, form) or set(wanted.split("+")) <= set(form)


def cross_product(
    ops: Sequence[str] | None, forms: Sequence[str] | None, sizes: Sequence[int] | None
) -> list[Point]:
    """Every point that the filters allow. Each of `forms` is `plain`, or options joined by `+`."""
    sized = [nbytes for nbytes in sizes or SIZES if nbytes]
    sizeless = [0] if not sizes or 0 in sizes else []
    return [
        Point(op, nbytes, form)
        for op, axes in AXES.items()
        if not ops or op in ops
        for form in itertools.product(*axes)
        if not forms or any(_matches(op, form, wanted) for wanted in forms)
        for nbytes in (sized if _has_size(op, form) else sizeless)
    ]
