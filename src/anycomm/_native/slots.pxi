# The first message of an object call: the lengths, and as much of the body as fits.

cdef struct Header:
    uint32_t mark, entries_bytes
    uint64_t pickle_bytes, body_bytes

cdef enum:
    SLOT = 256
    ROOM = SLOT - 24
    MARK = 0x411C0B1E

SLOT_BYTES, ROOM_BYTES = SLOT, ROOM


cpdef bytes slot_of(body, uint64_t pickle_bytes, uint32_t entries_bytes):
    cdef char[SLOT] slot
    cdef Header header = Header(MARK, entries_bytes, pickle_bytes, len(body))
    memset(slot, 0, SLOT)
    memcpy(slot, &header, sizeof(Header))
    memcpy(slot + sizeof(Header), <char *>body, min(header.body_bytes, <uint64_t>ROOM))
    return slot[:SLOT]


def lengths_in(Buffer slot not None):
    """Of the pickle, the entries and the whole body; None if this is not a slot."""
    cdef Header header
    memcpy(&header, slot.data, sizeof(Header))
    if header.mark == MARK:
        return header.pickle_bytes, header.entries_bytes, header.body_bytes


cdef list whole_pickles(char *slots, int count):
    """Each slot's pickle; None if any has more to come."""
    cdef Header header
    cdef list found = []
    for index in range(count):
        memcpy(&header, slots, sizeof(Header))
        if header.mark != MARK or header.entries_bytes or header.body_bytes > ROOM:
            return None
        found.append((slots + sizeof(Header))[:header.body_bytes])
        slots += SLOT
    return found
