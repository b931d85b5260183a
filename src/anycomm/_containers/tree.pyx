# cython: boundscheck=False, wraparound=False
"""Takes a container apart into its leaves, and builds another like it.

No tree library fits: they keep an OrderedDict's order, so that equal ones wouldn't match, and take
an unregistered Mapping for a leaf.
"""

cimport cython
from cpython.dict cimport PyDict_Keys, PyDict_Values
from cpython.list cimport PyList_GET_ITEM

from anycomm._core.view cimport is_container

import copy
from collections import UserDict
from collections.abc import Mapping

from anycomm._containers.structure import LEAF as _LEAF, Refusal, step_to, structure_of
from anycomm._errors import is_interruption

cdef enum:
    MOST_DEPTH = 64
    MOST_ITEMS = 1_000_000

cdef object LEAF = _LEAF
cdef tuple latest = (None, None)  # tokens and their Structure; any thread sets it, under the GIL


cdef object structure_for(list tokens):
    """Programs repeat themselves, and comparing the tokens is quicker than hashing them."""
    global latest
    cdef tuple known = latest
    cdef list others = known[0]
    cdef Py_ssize_t index
    if others is not None and len(others) == len(tokens):
        for index in range(len(tokens)):
            if PyList_GET_ITEM(tokens, index) != PyList_GET_ITEM(others, index):
                if type(tokens[index]) is not int or tokens[index] != others[index]:
                    break
        else:
            return known[1]
    known = latest = tokens, structure_of(tuple(tokens))
    return known[1]


@cython.final
cdef class Tree:
    """The argument called `name`, as it was at the call. `leaves` are in its own order.

    Anything but a container is a tree of one leaf.
    """

    def __init__(self, root, name):
        cdef void *ancestors[MOST_DEPTH]
        self.root, self.name, self.leaves, self.tokens = root, name, [], []
        try:
            if is_container(root):
                self.walk(root, ancestors, 0)
            else:
                self.leaves, self.tokens = [root], [LEAF]
            self.structure = structure_for(self.tokens)
        except Refusal as refusal:
            raise refusal.of(name) from None

    cdef int walk(self, object node, void **ancestors, int depth) except -1:
        cdef Py_ssize_t index
        for index in range(depth):
            if ancestors[index] == <void *>node:
                raise Refusal(ValueError, "is a container that holds itself, in a cycle")
        if depth == MOST_DEPTH:
            raise Refusal(ValueError, f"is nested more than {MOST_DEPTH} containers deep")
        ancestors[depth] = <void *>node
        kind = type(node)
        cdef list keys = None, children, tokens = self.tokens
        if kind is dict:
            keys, children = PyDict_Keys(node), PyDict_Values(node)
        elif isinstance(node, (list, tuple)):
            children = list(node)
        else:
            keys, children = list(node), list(node.values())
        if kind is not dict and kind is not list and kind is not tuple:
            self.others = self.others or []
            self.others.append(node)
        self.items += len(children)
        if self.items > MOST_ITEMS:
            raise Refusal(
                ValueError, f"takes the call past {MOST_ITEMS:,} items; put numbers in an array"
            )
        if keys is not None and len(keys) != len(children):
            raise Refusal(RuntimeError, "changed while it was being read")
        tokens.append(kind)
        tokens.append(len(children))
        for index in range(len(children)):
            child = children[index]
            if keys is not None:
                tokens.append(keys[index])
            if child is None:
                tokens.append(None)
            elif not is_container(child):
                tokens.append(LEAF)
                self.leaves.append(child)
            else:
                try:
                    self.walk(child, ancestors, depth + 1)
                except Refusal as refusal:
                    step = step_to(kind, index if keys is None else keys[index])
                    refusal.path = step + refusal.path
                    raise
        return 0

    cdef int hold_still(self) except -1:
        """Before a call whose result is rebuilt: prove that it can be, on copies that the program
        can't change meanwhile."""
        if self.others is not None:
            rebuilt(self, self.leaves, True)
        return 0

    cpdef object rebuild(self, list values):
        """A container of the same types and order, with these in place of `leaves`."""
        return rebuilt(self, values, False)

    cdef object build(self, list values, bint copying):
        kind = self.tokens[self.next_token]
        self.next_token += 1
        if kind is None:
            return None
        if kind is LEAF:
            self.next_leaf += 1
            return values[self.next_leaf - 1]
        cdef Py_ssize_t index, length = self.tokens[self.next_token], other = self.next_other
        cdef bint plain = kind is dict or kind is list or kind is tuple
        cdef bint has_keys = kind is dict or not plain and issubclass(kind, Mapping)
        self.next_token += 1
        self.next_other += not plain
        items = {} if has_keys else [None] * length
        for index in range(length):
            key = self.tokens[self.next_token] if has_keys else index
            self.next_token += has_keys
            try:
                items[key] = self.build(values, copying)
            except Refusal as refusal:
                refusal.path = step_to(kind, key) + refusal.path
                raise
        if plain:
            return tuple(items) if kind is tuple else items
        made = remake(self.others[other], items)
        if copying:
            self.others[other] = made
        return made


cdef object rebuilt(Tree tree, list values, bint copying):
    cdef Tree reader = Tree.__new__(Tree)  # with a place of its own, since two threads may wait
    reader.tokens, reader.others = tree.tokens, tree.others
    try:
        return reader.build(values, copying)
    except Refusal as refusal:
        raise refusal.of(tree.name) from refusal.__cause__


cdef object remake(object like, object items):
    """A container of the type of `like`, with its attributes, that holds a dict or list's items."""
    kind = type(like)
    try:
        if isinstance(like, tuple):
            return getattr(kind, "_make", kind)(items)
        made = copy.copy(like) if isinstance(like, (list, dict, UserDict)) else like
        if made is like:  # it is frozen, or a copy might share its items
            return kind(items)
        if isinstance(like, list):
            made[:] = items
        else:
            for key, item in items.items():
                made[key] = item
        return made
    except Exception as error:
        if is_interruption(error):
            raise
        reason = f"is a {kind.__name__}, which can't be rebuilt with new values ({error!r})"
        raise Refusal(TypeError, f"{reason}; convert it to a dict, list or tuple") from error
