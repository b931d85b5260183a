"""An object arrives as a pickle round trip gives it. Rank 0 draws the examples for one job."""

import importlib
import pickle
import reprlib

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import anycomm
import ranks
from objects import samples

# In bytes: around the first slot, the largest inline array, the largest slot and pickle's frame.
LENGTHS = (0, 2, 130, 32766, 32768, 50_000, 70_000)
SHAPES = ((), (0, 3), (5,), (2, 3), (2, 1, 3), (2, 3, 1, 1), (2, 3, 2, 4), (2, 4095), (2, 8, 2048))
CALLS = ("all_gather", "broadcast", "gather", "scatter", "send")


def recipes(frameworks):
    def kind(name, *arguments):
        choices = [a if isinstance(a, st.SearchStrategy) else one_of(a) for a in arguments]
        return st.tuples(st.just(name), *choices)

    def one_of(options):
        return st.sampled_from(list(options))

    def holders(inner):
        items = st.lists(inner, min_size=1, max_size=4)
        return st.one_of(
            kind("container", samples.CONTAINERS, items),
            kind("cycle", items),
            kind("stateful", samples.STATEFUL, scratch, (2, 70_000), items),
        )

    scratch = ["numpy", "bytearray", *({"torch"} & set(frameworks))]
    layouts = one_of(SHAPES).flatmap(
        lambda shape: st.tuples(st.just(shape), st.permutations(range(len(shape))))
    )
    leaves = [
        kind("value", (None, 1.5, "é", "x" * 70_000)),
        kind("again", range(8)),
        kind("memory", ("bytes", "bytearray"), (False, True), LENGTHS),
        kind("stateful", samples.STATEFUL, scratch, (2, 70_000), [[]]),
        kind("numpy", samples.NUMPY_DTYPES, ("plain", "read-only"), layouts),
        kind("numpy", samples.NUMPY_DTYPES, samples.NUMPY_FORMS, layouts),
    ]
    if "torch" in frameworks:
        dtypes = ("bool", "int16", "bfloat16", "float32", "complex64")
        leaves.append(kind("torch", dtypes, samples.TORCH_FORMS, layouts))
    if "paddle" in frameworks:
        leaves.append(kind("paddle", ("float32", "float64"), (False, True), layouts))
    objects = st.recursive(st.one_of(leaves), holders, max_leaves=4)
    return kind("container", ["list"], st.lists(objects, min_size=2, max_size=5))


def received(comm, call, recipe):
    """Make the call. Gives each object that arrived here, with pickle's copy of what was sent."""

    def sent(rank):
        builder = samples.Builder(7 * rank)  # the objects of a scatter share its scratch memory
        return [builder.build(recipe) for _ in range(comm.size if call == "scatter" else 1)]

    def pickled(rank):
        return [pickle.loads(pickle.dumps(obj, 5)) for obj in sent(rank)]

    mine = sent(comm.rank)
    if call == "scatter":
        return [(comm.scatter_object(mine, 1), pickled(1)[comm.rank])]
    if call in ("all_gather", "gather"):
        got = getattr(comm, f"{call}_object")(mine[0]) or []
        return [(obj, pickled(rank)[0]) for rank, obj in enumerate(got)]
    if call == "broadcast":
        got = comm.broadcast_object(mine[0], 1)
    else:
        got = comm.send_object(mine[0], 0) if comm.rank else comm.recv_object(1)
    return [] if comm.rank else [(got, pickled(1)[0])]


def difference(got, wanted):
    if got == wanted:
        return None
    if type(got) is type(wanted) in (list, tuple) and len(got) == len(wanted):
        return next(filter(None, map(difference, got, wanted)))
    return f"{reprlib.repr(got)}, where pickle gives {reprlib.repr(wanted)}"


def differences(comm, call, recipe):
    found = [
        difference(samples.observe(got, {}), samples.observe(wanted, {}, as_writable=True))
        for got, wanted in received(comm, call, recipe)
    ]
    return [text for texts in comm.all_gather_object(found) for text in texts if text]


def compare(backend, frameworks, examples):
    for name in frameworks:
        importlib.import_module(name)
    tried = []

    @seed(examples)
    @settings(
        max_examples=examples, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.sampled_from(CALLS), recipes(frameworks))
    def arrives_as_pickled(call, recipe):
        tried.append(comm.broadcast_object((call, recipe)))
        assert not (found := differences(comm, call, recipe)), found

    with anycomm.init(backend, timeout=100) as comm:
        if comm.rank == 0:
            arrives_as_pickled()
            comm.broadcast_object(None)
        while comm.rank and (example := comm.broadcast_object(None)):
            tried.append(differences(comm, *example))
    return len(tried)


@pytest.mark.parametrize(
    ("backend", "frameworks", "examples"),
    [
        ("shm", ["torch", "paddle"], 200),
        ("mpi", [], 100),
        *(
            pytest.param(backend, ["torch", "paddle"], 1500, marks=pytest.mark.slow)
            for backend in ranks.CPU_BACKENDS
        ),
    ],
)
def test_objects_arrive_as_pickle_gives_them(tmp_path, backend, frameworks, examples):
    env = {"HYPOTHESIS_STORAGE_DIRECTORY": str(tmp_path)}
    tried = ranks.values(compare, 2, backend, frameworks, examples, env=env, deadline=500)
    assert min(tried) >= examples
