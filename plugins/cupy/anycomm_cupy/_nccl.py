"""The `cupy-nccl` backend."""

from cupy.cuda import nccl, runtime

from anycomm.plugin import BackendUnavailableError, Bootstrap
from anycomm_cupy._baseline import CupyBaseline
from anycomm_nccl.backend import NcclBackend


class CupyNccl(NcclBackend):
    arrays = "cupy"

    def _load_library(self) -> None:
        if not nccl.available:
            cuda = runtime.runtimeGetVersion() // 1000
            raise BackendUnavailableError(
                f"CuPy could not load NCCL (pip install nvidia-nccl-cu{cuda})"
            )

    def _new_baseline(self, bootstrap: Bootstrap) -> CupyBaseline:
        return CupyBaseline(self.rank, self.size, self.device.index, bootstrap)
