"""The dtypes that MPI sums correctly, and its reductions. Importing this starts MPI."""

from anycomm_mpi import _library

MPI = _library.start()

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
