"""A collective whose data travels as float16, or as int8 on a scale that all ranks share."""

from dataclasses import replace
from typing import Any

import numpy as np

from anycomm.harness.bench._collectives import Collective
from anycomm.harness.bench._data import differences, epsilon, largest_difference
from anycomm.harness.bench._task import Spec
from anycomm.harness.bench._timing import Call
from anycomm.harness.operations import Array

INT8_MAX = 127


class Quantised(Collective):
    """`calls` are three: quantise, communicate, dequantise."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        work = spec.work
        self._scaled = work.bitwidth == 8
        self._terms = spec.size if work.reduction in ("sum", "avg") else 1
        wire = replace(work, dtype="int8" if self._scaled else "float16")
        if self._scaled and work.reduction == "avg":  # integers have no avg
            wire = replace(wire, reduction="sum")
        self._wire = Collective(replace(spec, work=wire))
        self._step = 1.0
        self._result = self.out
        self.error = 0.0

    def tiles(self) -> Array:
        # The usual data is whole numbers, which would understate the rounding error.
        return np.asarray(np.sin(super().tiles()))

    def _quantise(self, comm: Any) -> None:
        if not self._scaled:
            self._wire.x[...] = self.x
            return
        largest = np.array([max(float(self.x.max()), -float(self.x.min()))])
        # The sum must fit in int8 too, so each term may use only its share of the range.
        self._step = float(comm.all_reduce(largest, "max")[0]) / (INT8_MAX // self._terms)
        self._wire.x[...] = (self.x * (1 / self._step)).round()

    def _dequantise(self) -> None:
        if self.out is None:
            return
        self.out[...] = self._wire.out
        if self._scaled:
            share = self._terms if self.spec.work.reduction == "avg" else 1
            self._result = self.out
            self._result *= self._step / share  # Paddle makes a new array

    def calls(self, comm: Any) -> list[Call]:
        return [Call(self._quantise, (comm,)), *self._wire.calls(comm), Call(self._dequantise)]

    def reset(self) -> None:
        super().reset()
        self._wire.reset()
        if self.operation.in_place:  # its scale is read from every rank's buffer
            self.spec.arrays.fill(self.x, self.given)

    def wrong(self, returned: tuple[Any, ...]) -> int:
        self.error = 0.0
        if self.wanted is None:
            return 0
        got = self.spec.arrays.read(self._result)
        self.error = largest_difference(got, self.wanted) / float(np.abs(self.wanted).max())
        # Values are within 1. Each term is rounded, and so is each float16 partial sum.
        each = 0.51 * self._step if self._scaled else epsilon("float16") * self._terms
        return differences(got, self.wanted, absolute=each * self._terms)
