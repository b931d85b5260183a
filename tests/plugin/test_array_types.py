"""Array types that anycomm has never heard of, with an adapter and without."""

import array

import numpy as np

import anycomm
import ranks
from anycomm.plugin import ArrayAdapter, ArrayInfo, register


class Foreign:
    """Has DLPack and nothing else."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


class OldForeign(Foreign):
    """From before DLPack 1.0, which added keywords."""

    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()


def unknown_types():
    with anycomm.init("shm", timeout=60) as comm:
        mine = np.arange(6, dtype=np.int32) + 10 * comm.rank
        inputs = [Foreign(mine), OldForeign(mine), array.array("i", mine), memoryview(mine)]
        gathered = [comm.all_gather(x) for x in inputs]
        strided = comm.all_gather(Foreign(mine[::2]))
        targets = [Foreign(mine.copy()), array.array("i", mine)]
        assert all(comm.all_reduce(x) is x for x in targets)
        return gathered, strided, [targets[0].values.tolist(), targets[1].tolist()]


def test_dlpack_and_buffers_work_and_their_results_are_numpy():
    both = np.array([range(6), range(10, 16)], np.int32)
    for gathered, strided, reduced in ranks.values(unknown_types, 2):
        for result in gathered:
            assert type(result) is np.ndarray
            np.testing.assert_array_equal(result, both, strict=True)
        np.testing.assert_array_equal(strided, both[:, ::2], strict=True)
        assert reduced == [both.sum(axis=0).tolist()] * 2


def adapted():
    import sys
    import types

    writes = []

    class Adapter(ArrayAdapter):
        def empty(self, shape, dtype, device):
            return Foreign(np.empty(shape, dtype))

        def written(self, array):
            writes.append(array)

    class Subclass(Foreign):
        pass

    Foreign.__module__ = "foreign"
    sys.modules["foreign"] = types.SimpleNamespace(Foreign=Foreign)
    register(ArrayInfo("foreign", 1, Adapter, ("foreign.Foreign",)))
    with anycomm.init("shm", timeout=60) as comm:
        x = Subclass(np.full(2, comm.rank + 1.0))
        made = [comm.all_gather(x), comm.all_gather_v(x)[1]]
        made.append(comm.broadcast_object([Foreign(x.values)], root=1)[0])
        made.append(comm.all_gather_object(x.values, arrays="foreign")[1])
        assert all(type(result) is Foreign for result in made)
        values = [result.values.tolist() for result in made]
        assert x not in writes
        comm.all_reduce(x)
        assert x in writes
        return values


def test_an_adapter_makes_results_its_own_type_and_hears_of_writes():
    assert ranks.values(adapted, 2) == [[[[1, 1], [2, 2]], [2, 2], [2, 2], [2, 2]]] * 2
