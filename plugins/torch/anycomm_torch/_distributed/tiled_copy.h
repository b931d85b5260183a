/* Copies between two layouts of one shape. torch's copy misses the cache at each element of a
 * transposed tensor, and so takes longer than Gloo takes to reduce it. */
#include "dlpack.h"
#include "span.h"

/* A tile is at most TILE_BYTES, and one with a side under THIN elements needs no buffer. */
enum { TILE_BYTES = 64 << 10, LONGEST_SIDE = 128, THIN = 16, CACHE_LINE = 64, LINES_AHEAD = 8 };

/* Its steps are in bytes. */
typedef struct {
    int64_t length, to, from;
} Axis;

/* One line of a tile for each step along `outer`. One end of each must be contiguous. */
static void copy_lines(char *to, char *from, Axis outer, Axis inner, int64_t size) {
    int64_t fetched = outer.length < THIN || inner.length < THIN ? 0 : inner.length * size;
    for (int64_t i = 0; i < outer.length; i++, to += outer.to, from += outer.from) {
        /* The lines are too short for the processor to see the next ones coming. */
        for (int64_t at = 0; at < fetched; at += CACHE_LINE) {
            if (inner.from == size) __builtin_prefetch(from + LINES_AHEAD * outer.from + at);
            if (inner.to == size) __builtin_prefetch(to + LINES_AHEAD * outer.to + at, 1);
        }
        if (inner.to == size && inner.from == size) memcpy(to, from, inner.length * size);
        else if (inner.to == size) copy_runs(to, from, inner.length, inner.from, size, 1);
        else copy_runs(from, to, inner.length, inner.to, size, 0);
    }
}

/* `read` is innermost in the source, and `written` in the target. A tile goes through a padded
 * buffer, since rows that are a power of two apart would push each other out of the cache. */
static void copy_plane(char *to, char *from, Axis read, Axis written, int64_t size) {
    char buffer[TILE_BYTES + LONGEST_SIDE * LONGEST_SIDE / THIN * CACHE_LINE];
    int64_t side = size <= 4 ? LONGEST_SIDE : LONGEST_SIDE / 2;
    int64_t width = side * side / smaller(written.length, side);
    int64_t height = side * side / smaller(read.length, side);
    for (int64_t i = 0; i < read.length; i += width) {
        for (int64_t j = 0; j < written.length; j += height) {
            int64_t columns = smaller(read.length - i, width);
            int64_t rows = smaller(written.length - j, height), row = columns * size + CACHE_LINE;
            char *corner = to + i * read.to + j * written.to;
            char *source = from + i * read.from + j * written.from;
            Axis across = {columns, read.to, read.from}, down = {rows, written.to, written.from};
            if (rows < THIN) {
                copy_lines(corner, source, down, across, size);
            } else if (columns < THIN) {
                copy_lines(corner, source, across, down, size);
            } else {
                Axis in_down = {rows, row, down.from}, in_across = {columns, size, across.from};
                Axis out_across = {columns, across.to, size}, out_down = {rows, down.to, row};
                copy_lines(buffer, source, in_down, in_across, size);
                copy_lines(corner, buffer, out_across, out_down, size);
            }
        }
    }
}

/* The last two axes are the plane. */
static void copy_planes(char *to, char *from, const Axis *axes, int count, int64_t size) {
    if (count == 2) {
        copy_plane(to, from, axes[0], axes[1], size);
        return;
    }
    for (int64_t i = 0; i < axes->length; i++)
        copy_planes(to + i * axes->to, from + i * axes->from, axes + 1, count - 1, size);
}

static void swap_axes(Axis *a, Axis *b) {
    Axis first = *a;
    *a = *b, *b = first;
}

/* Returns 0, with nothing copied, unless the two are contiguous along different axes. */
static int tiled_copy(const DLTensor *to, const DLTensor *from) {
    Axis axes[MOST_DIMS];
    int count = 0;
    int64_t size = to->bits / 8;
    for (int at = 0; at < to->ndim; at++) {
        Axis axis = {to->shape[at], to->strides[at] * size, from->strides[at] * size};
        if (axis.length == 1) continue;
        if (!axis.length || !axis.to || count == MOST_DIMS) return 0;
        Axis *last = &axes[count ? count - 1 : 0];
        if (count && last->to == axis.length * axis.to && last->from == axis.length * axis.from)
            axis.length *= last->length, count--;
        axes[count++] = axis;
    }
    if (count < 2) return 0;
    for (int at = 0; at < count; at++)
        if (axes[at].to < axes[count - 1].to) swap_axes(&axes[at], &axes[count - 1]);
    for (int at = 0; at < count - 1; at++)
        if (axes[at].from < axes[count - 2].from) swap_axes(&axes[at], &axes[count - 2]);
    if (axes[count - 1].to != size || axes[count - 2].from != size) return 0;
    copy_planes((char *)to->data + to->byte_offset, (char *)from->data + from->byte_offset,
                axes, count, size);
    return 1;
}
