/* min and max as MPI user functions. The libraries' own can give ranks different zeros for
   min(0.0, -0.0), and MPICH compares unsigned numbers as signed. These order values by their bits,
   so the result doesn't depend on the order of the operands. */
#include <stdint.h>

typedef void (*UserFunction)(void *, void *, int *, void *);
enum { UNSIGNED, SIGNED, FLOATING };

/* Each gives a signed key that sorts as the value does. */
#define KEY_UNSIGNED(bits, value) (int##bits##_t)((value) ^ INT##bits##_MIN)
#define KEY_SIGNED(bits, value) (value)
#define KEY_FLOATING(bits, value) \
    (int##bits##_t)((value) ^ ((value) >> (bits - 1) & INT##bits##_MAX))

#define EXTREME(name, beats, kind, bits)                                              \
    static void name##_##kind##bits(void *from, void *to, int *count, void *type) {   \
        const int##bits##_t *a = from;                                                \
        int##bits##_t *b = to;                                                        \
        (void)type;                                                                   \
        for (int i = 0, end = *count; i < end; i++)                                   \
            b[i] = KEY_##kind(bits, a[i]) beats KEY_##kind(bits, b[i]) ? a[i] : b[i]; \
    }
#define BOTH(kind, bits) EXTREME(min, <, kind, bits) EXTREME(max, >, kind, bits)
#define EVERY_WIDTH(kind) BOTH(kind, 8) BOTH(kind, 16) BOTH(kind, 32) BOTH(kind, 64)
EVERY_WIDTH(UNSIGNED)
EVERY_WIDTH(SIGNED)
EVERY_WIDTH(FLOATING)

#define WIDTHS(name, kind)                                                        \
    {                                                                             \
        [1] = name##_##kind##8, [2] = name##_##kind##16, [4] = name##_##kind##32, \
        [8] = name##_##kind##64                                                   \
    }
#define KINDS(name) \
    { WIDTHS(name, UNSIGNED), WIDTHS(name, SIGNED), WIDTHS(name, FLOATING) }

static inline UserFunction extreme(int is_max, int kind, int itemsize) {
    static const UserFunction functions[2][3][9] = {KINDS(min), KINDS(max)};
    return functions[is_max][kind][itemsize];
}
