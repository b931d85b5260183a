"""Runs torch's own distributed tests, from its wheel: torch_suite.py RANKS OUT.json [PATTERN]

The ranks are forked, since importing torch three times for each case would take half an hour.
"""

import json
import multiprocessing
import os
import sys
import unittest
from pathlib import Path

size, out, *pattern = sys.argv[1:]
os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": size, "GLOO_SOCKET_IFNAME": "lo"}

import torch._dynamo  # noqa: E402, F401
from torch.testing._internal import common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

common_utils.SEED = 1234


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


def outcome(name):
    result = unittest.TestResult()
    unittest.TestSuite([Suite(name)]).run(result)
    if problems := result.errors + result.failures:
        return problems[0][1]
    return f"skipped: {result.skipped[0][1]}" if result.skipped else "passed"


outcomes = {}
loader = unittest.TestLoader()
loader.testNamePatterns = pattern or None
for name in loader.getTestCaseNames(Suite):
    outcomes[name] = outcome(name)
    print(name, outcomes[name].splitlines()[0], flush=True)
Path(out).write_text(json.dumps(outcomes))
