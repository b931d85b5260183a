"""The table of operations."""

cimport cython

OPERATIONS = {}


@cython.final
cdef class Operation:
    """One row of the table. `signature` is the same for calls that pair with each other."""

    def __init__(
        self, name, shape=NO_ARRAY, overlap=APART, *, inputs=EVERY_RANK, results=EVERY_RANK,
        reducing=False, sending=False, Operation pairs_with=None,
    ):
        self.name, self.shape, self.overlap = name, shape, overlap
        self.inputs, self.results, self.reducing, self.sending = inputs, results, reducing, sending
        self.rooted = self.inputs != EVERY_RANK or self.results != EVERY_RANK
        self.takes_containers = shape in (SAME_SHAPE, STACKED)  # a list could be taken for rows
        self.index = len(OPERATIONS)
        self.signature = self.index if pairs_with is None else pairs_with.signature
        OPERATIONS[name] = self


# The first NATIVE_COUNT are the methods that a Backend may have.
BARRIER = Operation("barrier")
BROADCAST = Operation("broadcast", SAME_SHAPE, IN_PLACE, inputs=ROOT, results=NOT_ROOT)
ALL_GATHER = Operation("all_gather", STACKED, OWN_ROW)
GATHER = Operation("gather", STACKED, results=ROOT)
SCATTER = Operation("scatter", ONE_ROW, inputs=ROOT)
ALL_TO_ALL = Operation("all_to_all", SAME_ROWS)
ALL_REDUCE = Operation("all_reduce", SAME_SHAPE, IN_PLACE, reducing=True)
REDUCE = Operation("reduce", SAME_SHAPE, IN_PLACE, results=ROOT, reducing=True)
REDUCE_SCATTER = Operation("reduce_scatter", ONE_ROW, OWN_ROW, reducing=True)

SEND = Operation("send", sending=True)
RECV = Operation("recv", pairs_with=SEND)
SEND_OBJECT = Operation("send_object", sending=True)
RECV_OBJECT = Operation("recv_object", pairs_with=SEND_OBJECT)

ALL_GATHER_V = Operation("all_gather_v")
ALL_TO_ALL_V = Operation("all_to_all_v")
BROADCAST_OBJECT = Operation("broadcast_object", inputs=ROOT)
ALL_GATHER_OBJECT = Operation("all_gather_object")
GATHER_OBJECT = Operation("gather_object", results=ROOT)
SCATTER_OBJECT = Operation("scatter_object", inputs=ROOT)
SPLIT = Operation("split")
REBUILD = Operation("rebuild")

# These take no number, because no other rank's call is compared with them.
PROBE = Operation("probe")
Operation("init")
Operation("close")
Operation("synchronize")
