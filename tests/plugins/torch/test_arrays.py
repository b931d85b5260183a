import warnings

import numpy as np
import pytest
import torch

from anycomm._dtypes import DTYPES, numpy_dtype, reductions_of
from anycomm.plugin import Buffer, Device
from anycomm_torch._arrays import TorchArrays

ARRAYS = TorchArrays()
CPU = Device("cpu")


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Like a DTensor, it has a shape and no storage."""

    @staticmethod
    def __new__(cls, offset=0):
        return torch.Tensor._make_wrapper_subclass(cls, (3,), (1,), offset)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def inference():
    with torch.inference_mode():
        return torch.ones(3)


def labelled():
    tensor = torch.ones(3)
    tensor.label = "kept by pickle"
    return tensor


def view_of_freed():
    """As FSDP leaves a parameter between its uses."""
    view = torch.ones(8)[2:]
    view.untyped_storage().resize_(0)
    return view


def view_of_fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(8)[2:]


def buffer(array, dtype):
    return Buffer(array.ctypes.data, array.nbytes, owner=array, dtype=dtype)


ORDINARY = {
    "plain": lambda: torch.ones(3),
    "complex": lambda: torch.ones(3, dtype=torch.complex64),
    "requires_grad": lambda: torch.ones(3, requires_grad=True),
    "not a leaf": lambda: torch.ones(3, requires_grad=True) * 1,
    "parameter": lambda: torch.nn.Parameter(torch.ones(3)),
    "subclass": lambda: torch.ones(3).as_subclass(Tagged),
    "inference": inference,
}
REFUSED = {
    "to_dense": lambda: torch.ones(3).to_sparse(),
    "sparse_csr": lambda: torch.ones(3, 3).to_sparse_csr(),
    "meta": lambda: torch.ones(3, device="meta"),
    "dequantize": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "float4_e2m1fn_x2": lambda: torch.empty(3, dtype=torch.float4_e2m1fn_x2),
    "Wrapper": Wrapper,
    "to_local": lambda: Wrapper(offset=5),
    "no memory": view_of_freed,
    "FakeTensor": view_of_fake,
    "MaskedTensor": lambda: torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])),
    "UninitializedParameter": torch.nn.UninitializedParameter,
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_export_shares_memory(kind):
    tensor = ORDINARY[kind]()
    np.from_dlpack(ARRAYS.export(tensor))[1] = 7
    assert tensor.tolist() == [1, 7, 1]


@pytest.mark.parametrize("kind", ORDINARY)
def test_assign_writes_outside_autograd(kind):
    tensor = ORDINARY[kind]()
    history = tensor.grad_fn
    ARRAYS.assign(tensor, torch.full((3,), 2, dtype=tensor.dtype))
    ARRAYS.written(tensor)
    assert tensor.tolist() == [2, 2, 2]
    assert tensor.grad_fn is history


def test_an_empty_tensor_is_exported():
    assert ARRAYS.export(torch.ones(0, 3)).shape == (0, 3)


def test_lazy_bits_go_through_assign():
    conjugate = torch.tensor([1 + 2j]).conj()
    for lazy, value in ((conjugate, 1 - 2j), (conjugate.imag, -2)):
        assert ARRAYS.export(lazy) is None
        copy = torch.empty(1, dtype=lazy.dtype)
        ARRAYS.assign(copy, lazy)
        assert np.from_dlpack(ARRAYS.export(copy))[0] == value


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_an_array_is_refused(cause):
    with warnings.catch_warnings(action="ignore"):
        tensor = REFUSED[cause]()
    with pytest.raises(TypeError, match=cause):
        ARRAYS.export(tensor)
    assert not ARRAYS.is_plain(tensor)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_a_transforms_wrapper_is_refused(transform):
    with pytest.raises(TypeError, match="outside vmap"):
        transform(ARRAYS.export)(torch.ones(2, 3))


def test_autograd_notices_a_write():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * x).sum()
    ARRAYS.written(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_a_bare_tensor_is_plain():
    plain = [kind for kind, make in ORDINARY.items() if ARRAYS.is_plain(make())]
    assert set(ORDINARY) - set(plain) == {"parameter", "subclass"}
    assert not ARRAYS.is_plain(labelled())


@pytest.mark.parametrize("dtype", DTYPES)
def test_empty_ignores_the_default_device(dtype):
    with torch.device("meta"):
        tensor = ARRAYS.empty((2, 3), dtype, CPU)
    assert (tensor.shape, str(tensor.dtype), tensor.is_cpu) == ((2, 3), f"torch.{dtype}", True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_reduce_agrees_with_numpy_or_declines(dtype):
    oracles = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    for reduction in oracles.keys() & reductions_of(dtype):
        a, b = (np.array(row).astype(numpy_dtype(dtype)) for row in ([0, 100, -3], [1, 100, 2]))
        expected = oracles[reduction](a, b)
        declines = dtype in ("uint16", "uint32", "uint64") and reduction in ("min", "max")
        assert ARRAYS.reduce(buffer(a, dtype), buffer(b, dtype), reduction) != declines
        assert declines or a.tobytes() == expected.tobytes(), reduction
