import socket
import sys
from pathlib import Path

import numpy as np
import pytest

import ranks


@pytest.mark.parametrize("n", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_ddp_trains_to_the_same_weights_as_on_gloo(n, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={n}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    job = [Path(__file__).with_name("ddp_job.py"), tmp_path]
    result = ranks.command(
        [*torchrun, *address, *job], env={"GLOO_SOCKET_IFNAME": "lo"}, deadline=240
    )
    assert result.returncode == 0, result.stderr
    ours, gloo, again = (
        np.stack([np.load(tmp_path / f"{attempt}-{rank}.npy") for rank in range(n)])
        for attempt in range(3)
    )
    assert (ours == ours[0]).all() and (ours == again).all()
    np.testing.assert_allclose(ours, gloo, rtol=0, atol=0 if n == 2 else 1e-5)  # sums' order
