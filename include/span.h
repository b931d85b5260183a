/* Host memory of any layout, addressed as if its elements lay end to end in row-major order. */
#ifndef ANYCOMM_SPAN_H
#define ANYCOMM_SPAN_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define MOST_DIMS 64

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* One of several contiguous arrays that count as one span. `end` is an offset in that. */
typedef struct {
    char *data;
    size_t end;
} Piece;

/* Of a strided array or, if it has `pieces`, of several arrays end to end. */
typedef struct {
    int ndim, itemsize;
    int64_t *shape, *strides; /* the strides are in bytes */
    const Piece *pieces;
    size_t piece_count;
} Layout;

typedef struct {
    char *data;
    size_t nbytes;
    const Layout *layout; /* NULL if it is contiguous and aligned */
} Span;

/* A constant `width` lets the compiler turn each memcpy into one move. */
#define COPY_RUNS(width)                                                               \
    if (packing) {                                                                     \
        _Pragma("GCC unroll 8") for (; count; count--, flat += (width), array += step) \
            memcpy(flat, array, width);                                                \
    } else {                                                                           \
        _Pragma("GCC unroll 8") for (; count; count--, flat += (width), array += step) \
            memcpy(array, flat, width);                                                \
    }                                                                                  \
    break

/* `count` runs of `width` bytes, which are `step` apart in the array. */
static inline void copy_runs(char *flat, char *array, size_t count, int64_t step, size_t width,
                             int packing) {
    switch (width) {
    case 1: COPY_RUNS(1);
    case 2: COPY_RUNS(2);
    case 4: COPY_RUNS(4);
    case 8: COPY_RUNS(8);
    case 16: COPY_RUNS(16);
    default:
        for (; count; count--, flat += width, array += step)
            memcpy(packing ? flat : array, packing ? array : flat, width);
    }
}

static inline void copy_pieces(char *flat, const Layout *layout, size_t offset, size_t nbytes,
                               int packing) {
    const Piece *piece = layout->pieces;
    for (size_t count = layout->piece_count, half; (half = count / 2); count -= half)
        piece += piece[half - 1].end <= offset ? half : 0;
    size_t start = piece == layout->pieces ? 0 : piece[-1].end;
    for (; nbytes; start = piece++->end) {
        char *array = piece->data + (offset - start);
        size_t length = smaller(piece->end - offset, nbytes);
        memcpy(packing ? flat : array, packing ? array : flat, length);
        flat += length, offset += length, nbytes -= length;
    }
}

/* Copies `nbytes` of a strided span, from `offset` on, to `flat` if `packing`, or else back. */
__attribute__((noinline, unused)) static void copy_strided(char *flat, const Span *span,
                                                           size_t offset, size_t nbytes,
                                                           int packing) {
    /* The axes, innermost first, merged wherever one continues another. */
    const Layout *layout = span->layout;
    size_t counts[MOST_DIMS], index[MOST_DIMS], width = (size_t)layout->itemsize;
    int64_t steps[MOST_DIMS];
    int axes = 0;
    if (!nbytes) return;
    if (layout->pieces) return copy_pieces(flat, layout, offset, nbytes, packing);
    for (int axis = layout->ndim - 1; axis >= 0; axis--) {
        size_t count = (size_t)layout->shape[axis];
        int64_t stride = layout->strides[axis];
        if (count == 1) continue;
        if (!axes && stride == (int64_t)width) width *= count;
        else if (axes && stride == steps[axes - 1] * (int64_t)counts[axes - 1])
            counts[axes - 1] *= count;
        else counts[axes] = count, steps[axes++] = stride;
    }
    if (!axes) counts[0] = 1, steps[axes++] = 0;
    size_t run = offset ? offset / width : 0, within = offset - run * width;
    int64_t at = 0;
    for (int axis = 0; axis < axes; axis++) {
        index[axis] = run ? run % counts[axis] : 0;
        run = run ? run / counts[axis] : 0;
        at += (int64_t)index[axis] * steps[axis];
    }
    for (;;) {
        size_t count = counts[0] - index[0], length = width;
        if (within || nbytes < width)
            count = 1, length = nbytes < width - within ? nbytes : width - within;
        else if (count * width > nbytes) count = nbytes / width;
        copy_runs(flat, span->data + at + within, count, steps[0], length, packing);
        flat += count * length, nbytes -= count * length, within = 0;
        if (!nbytes) return;
        at += (int64_t)count * steps[0], index[0] += count;
        for (int axis = 0; axis + 1 < axes && index[axis] == counts[axis]; axis++) {
            at += steps[axis + 1] - (int64_t)counts[axis] * steps[axis];
            index[axis] = 0, index[axis + 1]++;
        }
    }
}

/* Between two spans, of which at least one is strided. They are apart, or the very same. */
static inline void copy_spans(const Span *to, size_t to_offset, const Span *from,
                              size_t from_offset, size_t nbytes) {
    if (!to->layout) {
        copy_strided(to->data + to_offset, from, from_offset, nbytes, 1);
    } else if (!from->layout) {
        copy_strided(from->data + from_offset, to, to_offset, nbytes, 0);
    } else {
        char piece[4096];
        for (size_t at = 0; at < nbytes; at += sizeof piece) {
            size_t length = nbytes - at < sizeof piece ? nbytes - at : sizeof piece;
            copy_strided(piece, from, from_offset + at, length, 1);
            copy_strided(piece, to, to_offset + at, length, 0);
        }
    }
}

static inline void copy_whole(const Span *to, const Span *from) {
    if (to->layout || from->layout) copy_spans(to, 0, from, 0, to->nbytes);
    else if (to->data != from->data && to->nbytes) memmove(to->data, from->data, to->nbytes);
}

#endif
