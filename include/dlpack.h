/* The parts of the DLPack 1.x ABI that anycomm reads and writes. */
#ifndef ANYCOMM_DLPACK_H
#define ANYCOMM_DLPACK_H

#include <stdint.h>

typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

typedef struct DLManaged {
    DLTensor tensor;
    void *context;
    void (*deleter)(struct DLManaged *);
} DLManaged;

typedef struct DLVersioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct DLVersioned *);
    uint64_t flags;
    DLTensor tensor;
} DLVersioned;

typedef struct {
    uint32_t major, minor;
    void *older, *allocate;
    int (*export_managed)(void *object, DLVersioned **out);
    void *import_managed;
    int (*describe)(void *object, DLTensor *out);
} DLExchange;

#endif
