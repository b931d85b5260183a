"""Random programs of mixed calls, and a NumPy model of what they must give.

Every rank draws the same program from the seed, and models every rank's arrays. Collectives take
their arrays from a small pool, so that one in flight often feeds the next. Only a rank's layouts,
its choice of blocking or async, and its order of waiting are its own.
"""

import random

import numpy as np

import anycomm

COUNTS = (0, 1, 3, 13, 250, 3001, 17_000, 70_001)
DTYPES = ("int8", "int32", "int64", "float32", "complex128")
LAYOUTS = ("contiguous", "contiguous", "column", "reversed", "transposed", "padded", "unaligned")
UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def laid_out(values, layout):
    shape, dtype = values.shape, values.dtype
    if layout == "column":
        array = np.zeros((*shape, 2), dtype)[..., 1]
    elif layout == "reversed":
        array = np.zeros(shape, dtype)[..., ::-1]
    elif layout == "transposed":
        array = np.zeros(shape[::-1], dtype).T
    elif layout == "padded":
        array = np.zeros((*shape[:-1], shape[-1] + 3), dtype)[..., 2:-1]
    else:
        offset = int(layout == "unaligned")
        array = np.zeros(values.nbytes + offset, "uint8")[offset:].view(dtype).reshape(shape)
    array[...] = values
    return array


class Program:
    def __init__(self, comm, seed):
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.shared, self.own = random.Random(seed), random.Random(f"{seed} {comm.rank}")
        self.values = np.random.default_rng(seed)
        self.count, self.dtype = self.shared.choice(COUNTS), self.shared.choice(DTYPES)
        self.works, self.checks, self.deferred = [], [], []
        self.vectors = [self.new((self.count,)) for _ in range(3)]
        self.matrices = [self.new((self.size, self.count)) for _ in range(2)]

    def new(self, shape):
        """An array of this rank's, and the model of all ranks'. They are compared at the end."""
        model = self.values.integers(-2, 3, (self.size, *shape)).astype(self.dtype)
        array = laid_out(model[self.rank], self.own.choice(LAYOUTS))
        self.checks.append((array, model[self.rank]))
        return array, model

    def start(self, method, *args, expected=None, **options):
        """`expected` is for a result that the call allocates."""
        expected = None if expected is None else expected.copy()
        if self.own.random() < 0.6:
            self.works.append((method(*args, async_op=True, **options), expected))
        else:
            self.note(method(*args, **options), expected)

    def note(self, result, expected):
        if expected is not None:
            self.checks.append((result, expected))

    def into(self, method, args, pool, results, holders):
        """Make a call whose `results` go to an array of the pool or to a new one."""
        if self.shared.random() < 0.3 and method.__name__ != "scatter":
            self.start(method, *args, expected=results[self.rank] if self.rank in holders else None)
            return
        out, model = pool
        self.start(method, *args, out=out)
        model[holders] = results[holders]

    def collective(self):
        comm, size, draw = self.comm, self.size, self.shared
        root, everyone = draw.randrange(size), list(range(size))
        (x, xs), vector = draw.sample(self.vectors, 2)
        (rows, all_rows), matrix = draw.sample(self.matrices, 2)
        op = "sum" if self.dtype.startswith("complex") else draw.choice(list(UFUNCS))
        if op == "sum" and self.dtype[0] != "i" and np.abs([xs, all_rows[0]]).max(initial=0) > 1e4:
            return  # so that floats stay exact, in any order
        total = np.stack([UFUNCS[op].reduce(xs, dtype=xs.dtype)] * size)
        match draw.randrange(11):
            case 0:
                self.start(comm.barrier)
            case 1:
                self.start(comm.broadcast, x, root)
                xs[:] = xs[root].copy()
            case 2:
                self.into(comm.all_gather, (x,), matrix, np.stack([xs] * size), everyone)
            case 3:
                self.into(comm.gather, (x, root), matrix, np.stack([xs] * size), [root])
            case 4:
                self.into(comm.scatter, (rows, root), vector, all_rows[root], everyone)
            case 5:
                self.into(comm.all_to_all, (rows,), matrix, all_rows.swapaxes(0, 1), everyone)
            case 6:
                out, model = draw.choice([(None, xs), vector])
                self.start(comm.all_reduce, x, op, out=out)
                model[:] = total
            case 7:
                out, model = draw.choice([(None, xs), vector])
                self.start(comm.reduce, x, op, root, out=out)
                model[root] = total[root]
            case 8:
                shares = UFUNCS[op].reduce(all_rows, dtype=xs.dtype)
                self.into(comm.reduce_scatter, (rows, op), vector, shares, everyone)
            case 9:
                self.start(comm.all_gather, matrix[0][self.rank], out=matrix[0])
                matrix[1][:] = matrix[1][everyone, everyone]
            case 10:
                self.uneven(x, xs, root)

    def uneven(self, x, xs, root):
        comm, ends = self.comm, [self.shared.randint(0, self.count) for _ in range(self.size)]
        kind = self.shared.randrange(3)
        if kind == 0:
            for rank, part in enumerate(comm.all_gather_v(x[: ends[self.rank]])):
                self.note(part, xs[rank][: ends[rank]].copy())
        elif kind == 1:
            for rank, part in enumerate(comm.all_to_all_v([x[:end] for end in ends])):
                self.note(part, xs[rank][: ends[self.rank]].copy())
        else:
            got = comm.broadcast_object({"x": x}, root, arrays="numpy")
            self.note(got["x"], xs[root].copy())

    def messages(self):
        """Some are posted now. One end of others is left until after the next calls."""
        sends, recvs = [], []
        for _ in range(self.shared.randint(1, 4)):
            src, dst = self.shared.randrange(self.size), self.shared.randrange(self.size)
            shape = (self.shared.choice(COUNTS),)
            (x, xs), (out, outs) = self.new(shape), self.new(shape)
            outs[dst] = xs[src]
            sends += [(x, dst)] * (src == self.rank)
            recvs += [(out, src)] * (dst == self.rank)
        if self.own.random() < 0.5:
            self.post_deferred()
            self.works.append((self.comm.exchange(sends, recvs, async_op=True), None))
        else:
            self.deferred += [(self.comm.isend, pair) for pair in sends]
            self.deferred += [(self.comm.irecv, pair) for pair in recvs]

    def post_deferred(self):
        self.works += [(method(*pair), None) for method, pair in self.deferred]
        self.deferred = []

    def wait_for_all(self):
        self.post_deferred()
        self.own.shuffle(self.works)
        for work, expected in self.works:
            if self.own.random() < 0.2:
                work.done()
            self.note(work.wait(), expected)
        self.works = []

    def run(self, steps):
        for _ in range(steps):
            self.shared.choices([self.collective, self.messages, self.wait_for_all], [6, 3, 1])[0]()
            if self.own.random() < 0.5:
                self.post_deferred()
        self.wait_for_all()
        for got, expected in self.checks:
            np.testing.assert_array_equal(got, expected, strict=True)
        return len(self.checks)


def run_programs(backend, check, seeds):
    """Gives the number of arrays that it compared."""
    compared = 0
    with anycomm.init(backend, check=check, timeout=60) as comm:
        for seed in seeds:
            print("seed", seed, flush=True)
            compared += Program(comm, seed).run(30)
    return compared
