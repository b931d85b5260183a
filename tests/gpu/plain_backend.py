"""A stream-ordered backend as a third party writes one: plugin API 1, and `post` alone."""

from anycomm.plugin import Backend, BackendInfo, hookimpl

BYTE = 1
_never_collected = []  # CuPy would destroy them, which waits for the device


class Plain(Backend):
    stream_ordered = True
    arrays = "cupy"

    def __init__(self, rank, size, device, bootstrap):
        from cupy.cuda import nccl

        super().__init__(rank, size, device, bootstrap)
        self.nccl = nccl
        unique = bootstrap.all_gather(nccl.get_unique_id() if rank == 0 else b"")[0]
        self.comm = nccl.NcclCommunicator(size, unique, rank)
        _never_collected.append(self.comm)

    def post(self, sends, recvs, stream):
        self.nccl.groupStart()
        for method, transfers in ((self.comm.send, sends), (self.comm.recv, recvs)):
            for buffer, peer in transfers:
                method(buffer.address, buffer.nbytes, BYTE, peer, stream)
        self.nccl.groupEnd()

    def close(self):
        self.comm.destroy()

    def abort(self):
        self.comm.abort()


class Unabortable(Plain):
    def abort(self):
        pass


class Ungrouped(Plain):
    def post(self, sends, recvs, stream):
        for send in sends:
            super().post([send], [], stream)
        for recv in recvs:
            super().post([], [recv], stream)


class OnTheDefaultStream(Plain):
    def post(self, sends, recvs, stream):
        super().post(sends, recvs, 0)


@hookimpl
def anycomm_backends():
    kinds = (Plain, Unabortable, Ungrouped, OnTheDefaultStream)
    return [
        BackendInfo(kind.__name__.lower(), 1, lambda kind=kind: kind, memory=("cuda",))
        for kind in kinds
    ]
