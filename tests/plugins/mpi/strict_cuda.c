/* Preloaded, it ends a rank that gives the stand-in's device memory to a call that Open MPI doesn't
 * list as CUDA-aware both with and without UCX.
 *
 * It needs no mpi.h: every argument is passed on as one machine word.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef uintptr_t Word;
#define PARAMETERS Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i
typedef int (*Call)(PARAMETERS);

static void *mpi;
static int (*device_of)(Word);

void strict_start(const char *mpi_file, const char *cuda_file) {
  mpi = dlopen(mpi_file, RTLD_NOW | RTLD_NOLOAD);
  device_of = (int (*)(Word))dlsym(dlopen(cuda_file, RTLD_NOW), "standin_memory_device");
}

/* Counts the calls that had device memory, in `strict_<name>`. */
#define WATCH(name, listed, first, second)                               \
  int strict_##name;                                                     \
  int MPI_##name(PARAMETERS) {                                           \
    if (device_of(first) >= 0 || device_of(second) >= 0) {               \
      strict_##name++;                                                   \
      if (!listed) {                                                     \
        fputs("MPI_" #name " was given device memory\n", stderr);        \
        _Exit(86);                                                       \
      }                                                                  \
    }                                                                    \
    return ((Call)dlsym(mpi, "PMPI_" #name))(a, b, c, d, e, f, g, h, i); \
  }

WATCH(Isend, 1, a, 0)
WATCH(Irecv, 1, a, 0)
WATCH(Bcast, 1, a, 0)
WATCH(Allgather, 1, a, d)
WATCH(Alltoall, 1, a, d)
WATCH(Gather, 1, a, d)
WATCH(Scatter, 1, a, d)
WATCH(Ibcast, 0, a, 0)
WATCH(Iallgather, 0, a, d)
WATCH(Ialltoall, 0, a, d)
WATCH(Igather, 0, a, d)
WATCH(Iscatter, 0, a, d)
WATCH(Iallreduce, 0, a, b)
WATCH(Ireduce, 0, a, b)
WATCH(Ireduce_scatter_block, 0, a, b)
