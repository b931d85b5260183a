/* Copies of bulk data: within this process, and to or from another. */
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

#include "channel.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

#define BOUNCE_BYTES (128 << 10)

/* AMD's `rep movsb`, which glibc and the kernel use, is up to 15 times slower when the destination
   is just past the source within a page. Two arrays allocated one after the other often are. */
static int is_awkward(const char *to, const char *from) {
#ifdef __SSE2__
    return (((uintptr_t)to - (uintptr_t)from - 1) & 4095) < 31;
#else
    return (void)to, (void)from, 0;
#endif
}

void copy_long(char *to, const char *from, size_t nbytes, int past_cache) {
#ifdef __SSE2__
    if (past_cache || is_awkward(to, from)) {
        size_t at = -(uintptr_t)to & 63;
        memcpy(to, from, at);
        for (; at + 64 <= nbytes; at += 64)
            for (size_t part = at; part < at + 64; part += 16) {
                __m128i bits = _mm_loadu_si128((const __m128i *)(from + part));
                if (past_cache) _mm_stream_si128((__m128i *)(to + part), bits);
                else _mm_store_si128((__m128i *)(to + part), bits);
            }
        _mm_sfence();
        to += at, from += at, nbytes -= at;
    }
#endif
    (void)past_cache;
    memcpy(to, from, nbytes);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static size_t copy_avx2(char *to, const char *from, size_t nbytes) {
    size_t at = -(uintptr_t)to & 63;
    memcpy(to, from, at);
    for (; at + 64 <= nbytes; at += 64) {
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + at));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + at + 32));
        _mm256_store_si256((__m256i *)(to + at), low);
        _mm256_store_si256((__m256i *)(to + at + 32), high);
    }
    return at;
}
#endif

/* Plain loads fetch another core's lines faster than `rep movsb` does. */
void copy_lines(char *to, const char *from, size_t nbytes) {
    size_t at = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) at = copy_avx2(to, from, nbytes);
#endif
    copy(to + at, from + at, nbytes - at);
}

/* After this no peer starts a copy to or from this process, and none trusts one that it has made.

   A peer may be stopped for any time between its look at the flag and its system call. But the
   kernel takes the length from shared memory, where it is zero by then. */
void channel_withdraw(Channel *channel) {
    for (int peer = 0; peer < channel->size; peer++) {
        Pipe *pipe = channel->ends[peer].pipe;
        atomic_store(&pipe->withdrawn, 1);
        __atomic_store_n(&pipe->remote.iov_len, 0, __ATOMIC_SEQ_CST);
    }
}

static int copy_across(Channel *channel, int peer, char *local, char *remote, size_t nbytes,
                       int writing) {
    Pipe *pipe = channel->ends[channel->size + peer].pipe;
    while (nbytes) {
        struct iovec here = {local, nbytes};
        ssize_t copied = 0;
        pipe->remote.iov_base = remote;
        __atomic_store_n(&pipe->remote.iov_len, nbytes, __ATOMIC_SEQ_CST);
        if (!atomic_load(&pipe->withdrawn))
            copied = (writing ? process_vm_writev : process_vm_readv)(channel->pids[peer], &here, 1,
                                                                      &pipe->remote, 1, 0);
        atomic_thread_fence(memory_order_acquire);
        int withdrawn = atomic_load(&pipe->withdrawn);
        if (copied <= 0 || withdrawn) {
            channel->base.error = withdrawn ? ECONNABORTED : copied ? errno : EFAULT;
            channel->error_peer = peer;
            return 0;
        }
        local += copied;
        remote += copied;
        nbytes -= (size_t)copied;
    }
    return 1;
}

int copy_remote(Channel *channel, int peer, char *local, char *remote, size_t nbytes, int writing) {
    int awkward =
        nbytes >= LONG_BYTES && (writing ? is_awkward(remote, local) : is_awkward(local, remote));
    if (awkward && !channel->bounce) channel->bounce = aligned_alloc(4096, BOUNCE_BYTES + 4096);
    if (!awkward || !channel->bounce)
        return copy_across(channel, peer, local, remote, nbytes, writing);
    char *bounce = channel->bounce + (((uintptr_t)remote + 2048) & 4095);
    for (size_t at = 0; at < nbytes; at += BOUNCE_BYTES) {
        size_t piece = smaller(nbytes - at, BOUNCE_BYTES);
        if (writing) copy(bounce, local + at, piece);
        if (!copy_across(channel, peer, bounce, remote + at, piece, writing)) return 0;
        if (!writing) copy(local + at, bounce, piece);
    }
    return 1;
}
