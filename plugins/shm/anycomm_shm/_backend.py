"""Sets a channel up. Its calls are compiled."""

import os
import struct

from anycomm.plugin import Backend, Bootstrap, Device
from anycomm_shm._channel import Channel, let_siblings_copy


class ShmBackend(Channel, Backend):
    def __init__(self, rank: int, size: int, device: Device, bootstrap: Bootstrap) -> None:
        Backend.__init__(self, rank, size, device, bootstrap)
        if size == 1:
            return
        self.attach(bootstrap.shared_memory(Channel.nbytes(size)), rank, size)
        records = bootstrap.all_gather(struct.pack("qQ", os.getpid(), self.probe_address()))
        peers = [struct.unpack("qQ", record) for record in records]

        def all_can_copy() -> bool:
            allowed = os.environ.get("ANYCOMM_SHM_SINGLE_COPY") != "0" and self.probe(peers)
            return all(bootstrap.all_gather(b"y" if allowed else b""))

        # Containers often forbid process_vm_readv; everything then goes through shared memory.
        single_copy = all_can_copy()
        if not single_copy:
            if os.environ.get("ANYCOMM_SHM_SINGLE_COPY") != "0":
                let_siblings_copy()
            bootstrap.all_gather(b"")
            single_copy = all_can_copy()
        self.use_single_copy(single_copy)

    def addresses(self, device: Device) -> bool:
        return device == "cpu"
