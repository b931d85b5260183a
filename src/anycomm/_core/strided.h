/* Copies between an array of any layout and flat memory, in row-major order. */
#include <stdint.h>
#include <string.h>

#define MOST_DIMS 64

/* A constant `width` lets the compiler turn each memcpy into one move. */
#define COPY_RUN(width)                                                             \
    if (packing)                                                                    \
        for (int64_t i = 0; i < count; i++) memcpy(flat + i * (width), array + i * stride, (size_t)(width)); \
    else                                                                            \
        for (int64_t i = 0; i < count; i++) memcpy(array + i * stride, flat + i * (width), (size_t)(width)); \
    break

static inline void copy_run(char *flat, char *array, int64_t count, int64_t stride, int64_t width,
                            int packing) {
    switch (width) {
    case 1: COPY_RUN(1);
    case 2: COPY_RUN(2);
    case 4: COPY_RUN(4);
    case 8: COPY_RUN(8);
    case 16: COPY_RUN(16);
    default: COPY_RUN(width);
    }
}

/* `packing` copies from the array to `flat`, and otherwise back. The array is not empty. */
static inline void copy_strided(char *flat, char *array, int ndim, const int64_t *shape,
                                const int64_t *strides, int64_t itemsize, int packing) {
    /* Innermost first, with axes merged wherever one continues another. */
    int64_t counts[MOST_DIMS], steps[MOST_DIMS], index[MOST_DIMS], width = itemsize;
    int axes = 0;
    for (int axis = ndim - 1; axis >= 0; axis--) {
        if (shape[axis] == 1) continue;
        if (!axes && strides[axis] == width) {
            width *= shape[axis];
        } else if (axes && strides[axis] == steps[axes - 1] * counts[axes - 1]) {
            counts[axes - 1] *= shape[axis];
        } else {
            counts[axes] = shape[axis], steps[axes] = strides[axis], index[axes] = 0;
            axes++;
        }
    }
    if (!axes) counts[0] = 1, steps[0] = 0;
    for (;;) {
        copy_run(flat, array, counts[0], steps[0], width, packing);
        flat += counts[0] * width;
        int axis = 1;
        for (; axis < axes && ++index[axis] == counts[axis]; axis++) {
            array -= (counts[axis] - 1) * steps[axis];
            index[axis] = 0;
        }
        if (axis >= axes) return;
        array += steps[axis];
    }
}
