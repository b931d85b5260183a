"""What the CUDA plugins share: one NCCL backend, and the CUDA driver's streams and events.

It registers nothing. A plugin subclasses `backend.NcclBackend` and `arrays.CudaArrays`.
"""
