"""Objects to send, built from recipes that are plain data, and all that can be seen of one."""

import collections
import copyreg
import dataclasses
import math
import pickle
import sys

import numpy as np

from anycomm._dtypes import numpy_dtype

NUMPY_DTYPES = {
    **{name: np.dtype(name) for name in ("?", "u1", "q", "f2", "f4", "c16", "g", ">f4", ">i2")},
    **{name: np.dtype(name) for name in ("S3", "U2", "M8[s]", "m8[ns]", "O", "T", "i4,>f8")},
    "bfloat16": numpy_dtype("bfloat16"),
    "aligned": np.dtype([("a", "u1"), ("b", "f8", (2,))], align=True),
    "metadata": np.dtype("f4", metadata={"unit": "m"}),
}


class Labelled(np.ndarray):
    pass


@dataclasses.dataclass
class Record:
    items: list


Pair = collections.namedtuple("Pair", "first rest")


class Stateful:
    """It writes its state into memory that other instances use too."""

    def __init__(self, scratch, value, items):
        self.scratch, self.value, self.items = scratch, value, items

    def fill(self, value):
        if isinstance(self.scratch, bytearray):
            self.scratch[:] = bytes([value]) * len(self.scratch)
            return [pickle.PickleBuffer(self.scratch), self.scratch]
        self.scratch[:] = value
        return [self.scratch[:], self.scratch.reshape((2, -1)).T]

    def __getstate__(self):
        return {"state": self.fill(self.value), "items": self.items}


class Reducing(Stateful):
    def __reduce__(self):
        return Record, ([self.fill(self.value), self.items],)


class Yielding(Stateful):
    def __reduce__(self):
        return list, (), None, (self.fill(self.value + step) for step in range(3))


class Registered(Stateful):
    __getstate__ = object.__getstate__


copyreg.pickle(Registered, Reducing.__reduce__)


def read_only(array):
    array.flags.writeable = False
    return array


STATEFUL = {kind.__name__: kind for kind in (Stateful, Reducing, Yielding, Registered)}
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "dict": lambda items: dict(enumerate(items)),
    "ordered": lambda items: collections.OrderedDict(enumerate(items)),
    "record": Record,
    "pair": lambda items: Pair(items[:1], items[1:]),
}
NUMPY_FORMS = {
    "plain": lambda x: x,
    "read-only": read_only,
    "stepped": lambda x: x[..., ::2] if x.ndim else x,
    "reversed": lambda x: x[::-1] if x.ndim else x,
    "broadcast": lambda x: np.broadcast_to(x, (2, *x.shape)),
    "subclass": lambda x: x.view(Labelled),
    "recarray": lambda x: x.view(np.recarray),
    "masked": lambda x: np.ma.array(x, mask=np.arange(x.size).reshape(x.shape) % 2),
}
TORCH_FORMS = ("plain", "grad", "parameter", "attribute", "conjugate", "offset")


class Builder:
    """Builds one object. `salt` makes its values differ from another's of the same recipe."""

    def __init__(self, salt):
        self.salt, self.made, self.scratch = salt, [], {}

    def build(self, recipe):
        kind, *arguments = recipe
        self.made.append(getattr(self, kind)(*arguments))
        return self.made[-1]

    def numbers(self, shape):
        self.salt += 1
        return ((np.arange(math.prod(shape)) + self.salt) % 101).reshape(shape)

    def value(self, value):
        return value

    def again(self, index):
        return self.made[index % len(self.made)] if self.made else None

    def container(self, kind, recipes):
        return CONTAINERS[kind]([self.build(recipe) for recipe in recipes])

    def cycle(self, recipes):
        items = [self.build(recipe) for recipe in recipes]
        items.append({"parent": items})
        return items

    def memory(self, kind, wrapped, length):
        data = (bytes if kind == "bytes" else bytearray)(self.numbers((length,)).astype("u1"))
        return pickle.PickleBuffer(data) if wrapped else data

    def stateful(self, kind, framework, length, recipes):
        if (framework, length) not in self.scratch:
            scratch = np.zeros(length, "u1")
            if framework != "numpy":
                convert = sys.modules["torch"].tensor if framework == "torch" else bytearray
                scratch = convert(scratch)
            self.scratch[framework, length] = scratch
        self.salt += 1
        value = self.salt % 101
        items = [self.build(recipe) for recipe in recipes]
        return STATEFUL[kind](self.scratch[framework, length], value, items)

    def numpy(self, dtype, form, layout):
        shape, order = layout
        array = np.zeros(shape, NUMPY_DTYPES[dtype])
        array[...] = self.numbers(shape).astype(array.dtype)
        return NUMPY_FORMS[form](array.transpose(order))

    def torch(self, dtype, form, layout):
        torch, (shape, order) = sys.modules["torch"], layout
        numbers = self.numbers((2, *shape))
        whole = torch.tensor(numbers * 1j if "complex" in dtype else numbers)
        whole = whole.to(getattr(torch, dtype))
        tensor = (whole[1] if form == "offset" else whole[0].clone()).permute(order)
        differentiable = tensor.is_floating_point() or tensor.is_complex()
        if form == "attribute":
            tensor.label = self.numbers((2,))
        if form == "parameter":
            return torch.nn.Parameter(tensor, differentiable)
        if form == "conjugate":
            return tensor.conj()
        return tensor.requires_grad_(form == "grad" and differentiable)

    def paddle(self, dtype, grad, layout):
        shape, order = layout
        tensor = sys.modules["paddle"].to_tensor(self.numbers(shape).astype(dtype))
        tensor = tensor.transpose(order) if shape and 0 not in shape else tensor
        tensor.stop_gradient = not grad
        return tensor


def observe(obj, seen, *, as_writable=False):
    """Plain data that is equal for objects which a program can't tell apart.

    With `as_writable`, every array is reported as writable.
    """

    def each(items):
        return [observe(item, seen, as_writable=as_writable) for item in items]

    if obj is None or isinstance(obj, int | float | str):
        return repr(obj)
    if id(obj) in seen:
        return "again", seen[id(obj)][0]
    seen[id(obj)] = len(seen), obj
    kind, package = type(obj).__name__, type(obj).__module__.partition(".")[0]
    if isinstance(obj, np.ndarray):
        data, dtype = np.asarray(obj), obj.dtype
        values = data.tolist() if dtype.hasobject or dtype.names else data.tobytes()
        if dtype.names or dtype.char == "g":  # which have bytes that mean nothing
            values = [data[name].tobytes() for name in dtype.names or ()] or data.tolist()
        strides = [step for step, length in zip(obj.strides, obj.shape, strict=True) if length > 1]
        return (
            (kind, repr(dtype), dict(dtype.metadata or {}), obj.shape, obj.size and strides),
            (as_writable or obj.flags.writeable, np.ma.getmask(obj).tobytes(), values),
        )
    if package == "torch":
        values = obj.detach().resolve_conj().to(sys.modules["torch"].complex128).numpy().tobytes()
        layout = kind, str(obj.dtype), tuple(obj.shape), obj.stride()
        return layout, obj.requires_grad, obj.is_leaf, obj._is_view(), each([vars(obj)]), values
    if package == "paddle":
        layout = kind, str(obj.dtype), list(obj.shape), obj.is_contiguous()
        return layout, obj.stop_gradient, obj.numpy().tobytes()
    if isinstance(obj, bytes | bytearray):
        return kind, bytes(obj)
    if isinstance(obj, dict):
        return kind, list(obj), each(obj.values())
    return kind, each(obj if isinstance(obj, list | tuple) else [vars(obj)])
