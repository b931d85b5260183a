/* A call that only lets MPI make progress. Any thread may make it, even while another finalizes:
   MPI_Finalize first deletes MPI_COMM_SELF's attributes, and one of those ends the nudges. */
#include <pthread.h>
#include <stdint.h>

typedef int (*Iprobe)(int, int, uintptr_t, int *, uintptr_t *);
typedef int (*CopyAttribute)(uintptr_t, int, void *, void *, void *, int *);
typedef int (*DeleteAttribute)(uintptr_t, int, void *, void *);
typedef int (*CreateKeyval)(CopyAttribute, DeleteAttribute, int *, void *);
typedef int (*SetAttribute)(uintptr_t, int, void *);

static pthread_mutex_t nudging = PTHREAD_MUTEX_INITIALIZER;
static Iprobe probe; /* NULL once MPI is ending */
static uintptr_t comm_self;

static void nudge(void) {
    uintptr_t status[16];
    int found;
    if (pthread_mutex_trylock(&nudging)) return;
    if (probe) probe(0, 0, comm_self, &found, status);
    pthread_mutex_unlock(&nudging);
}

static int never_copy(uintptr_t comm, int key, void *state, void *in, void *out, int *copied) {
    return *copied = 0;
}

static int end_nudges(uintptr_t comm, int key, void *value, void *state) {
    pthread_mutex_lock(&nudging);
    probe = NULL;
    return pthread_mutex_unlock(&nudging);
}

/* It takes MPI_COMM_SELF and the addresses of those MPI functions, and gives MPI's code. */
static int allow_nudges(uintptr_t self, uintptr_t iprobe, uintptr_t create_keyval,
                        uintptr_t set_attr) {
    int key, code = ((CreateKeyval)create_keyval)(never_copy, end_nudges, &key, NULL);
    comm_self = self, probe = (Iprobe)iprobe;
    return code ? code : ((SetAttribute)set_attr)(self, key, NULL);
}
