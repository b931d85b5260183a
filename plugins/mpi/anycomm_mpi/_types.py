"""The sizes and reductions that MPI gets right. Importing this starts MPI."""

from anycomm_mpi import _library

MPI = _library.start()

MESSAGE_BYTES = 1 << 30  # Open MPI 5 refuses counts over 2**31
REDUCTION_BYTES = 16 << 20  # a reduction takes scratch memory as large as its buffer

# Open MPI saturates sums of 8 and 16 bits, and float16 depends on the build.
TYPES = {
    "int32": MPI.INT32_T,
    "int64": MPI.INT64_T,
    "uint32": MPI.UINT32_T,
    "uint64": MPI.UINT64_T,
    "float32": MPI.FLOAT,
    "float64": MPI.DOUBLE,
}
OPS = {"sum": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}


def is_right(dtype: str, reduction: str) -> bool:
    # Ranks can get different zeros from min(0.0, -0.0), and MPICH compares unsigned as signed.
    ordered = reduction in ("min", "max")
    return dtype in TYPES and reduction in OPS and (dtype[0] == "i" or not ordered)
