/* Gives commands to NCCL and the driver, on the caller's thread or on the launcher. */
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "channel.h"

void channel_init(Channel *channel) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&channel->changed, &monotonic);
    pthread_mutex_init(&channel->lock, NULL);
    sem_init(&channel->wake, 0, 0);
}

int channel_start_thread(Channel *channel, void *(*body)(void *)) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all); /* signals are for Python's threads */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    channel->threads++;
    int error = pthread_create(&thread, NULL, body, channel);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) channel->threads--;
    else pthread_detach(thread);
    return error;
}

static void fail(Channel *channel, const char *library, const char *what, const char *detail) {
    pthread_mutex_lock(&channel->lock);
    if (!channel->failed)
        snprintf(channel->error, sizeof channel->error, "%s: %s%s%s", library, what,
                 *detail ? ". " : "", detail);
    channel->failed = 1;
    pthread_mutex_unlock(&channel->lock);
}

static void check_nccl(Channel *channel, int status) {
    if (status && status != NCCL_IN_PROGRESS)
        fail(channel, "NCCL", channel->nccl->error_text(status), channel->nccl->last_error(NULL));
}

static void check_cuda(Channel *channel, int status) {
    const char *name = NULL;
    if (!status) return;
    channel->cuda->error_name(status, &name);
    fail(channel, "CUDA", name ? name : "an unknown error", "");
}

static int enter(Channel *channel) {
    channel->inside++;
    if (!channel->stopped && !channel->failed) return 1;
    channel->inside--;
    return 0;
}

/* Outside one group, sends and receives run one after another, and deadlock. */
static int post(const Nccl *nccl, void *comm, const Command *command) {
    int status = nccl->group_start();
    if (status) return status;
    for (size_t i = 0; i < command->count && !status; i++) {
        const Message *m = &command->messages[i];
        status = (m->sending ? nccl->send : nccl->recv)(m->data, m->nbytes, NCCL_UINT8, m->peer,
                                                        comm, command->stream);
        if (status == NCCL_IN_PROGRESS) status = 0;
    }
    int ended = nccl->group_end(); /* a group left open would swallow this thread's later calls */
    return status ? status : ended;
}

static int call_nccl(Channel *channel, const Command *c) {
    const Nccl *nccl = channel->nccl;
    void *comm = channel->comm;
    switch (c->kind) {
    case ALL_REDUCE:
        return nccl->all_reduce(c->x, c->out, c->count, c->type, c->reduction, comm, c->stream);
    case REDUCE:
        return nccl->reduce(c->x, c->out, c->count, c->type, c->reduction, c->root, comm,
                            c->stream);
    case REDUCE_SCATTER:
        return nccl->reduce_scatter(c->x, c->out, c->count, c->type, c->reduction, comm, c->stream);
    case ALL_GATHER:
        return nccl->all_gather(c->x, c->out, c->count, c->type, comm, c->stream);
    case BROADCAST:
        return nccl->broadcast(c->x, c->out, c->count, c->type, c->root, comm, c->stream);
    case MESSAGES:
        return post(nccl, comm, c);
    default: {
        int status = nccl->init_rank(&comm, channel->size, channel->id, channel->rank);
        if (!status || status == NCCL_IN_PROGRESS) channel->comm = comm;
        return status;
    }
    }
}

void channel_run(Channel *channel, const Command *command) {
    const Cuda *cuda = channel->cuda;
    void *before = enter_context(cuda, channel->context);
    if (command->kind == RECORD) {
        check_cuda(channel, cuda->record_event(command->event, command->stream));
    } else if (command->kind == AWAIT) {
        check_cuda(channel, cuda->await_event(command->stream, command->event, 0));
    } else if (enter(channel)) {
        int status = call_nccl(channel, command);
        /* NCCL_COMM_BLOCKING=0 makes every communicator of the process non-blocking. */
        while (status == NCCL_IN_PROGRESS && !channel->stopped) {
            sched_yield();
            int asked = channel->nccl->async_error(channel->comm, &status);
            if (asked) status = asked;
        }
        check_nccl(channel, status);
        channel->inside--;
    }
    leave_context(cuda, before);
}

static void poll_error(Channel *channel) {
    int status = 0;
    /* While a non-blocking call is in progress, only its own thread may ask. */
    if (!channel->comm || channel->launched < channel->deferred || !enter(channel)) return;
    int asked = channel->nccl->async_error(channel->comm, &status);
    check_nccl(channel, asked ? asked : status);
    channel->inside--;
}

size_t channel_query(Channel *channel, Slot **slots, size_t count) {
    size_t passed = 0;
    int status = 0;
    while (passed < count && slots[passed]->turn <= channel->launched &&
           !(status = query_relaxed(channel->cuda, slots[passed]->event)))
        passed++;
    if (status != CUDA_NOT_READY) check_cuda(channel, status);
    poll_error(channel); /* afterwards: a kernel also ends when it gives up */
    return channel->aborting || channel->failed ? 0 : passed;
}

static void leave_graph(void *channel) { ((Channel *)channel)->graphs--; }

int channel_join_graph(Channel *channel, void *graph) {
    enum { NO_DESTRUCTOR_SYNC = 1, MOVE = 1 };
    void *object;
    int status = channel->cuda->create_user_object(&object, channel, leave_graph, 1,
                                                   NO_DESTRUCTOR_SYNC);
    if (status) return status;
    channel->graphs++;
    return channel->cuda->retain_user_object(graph, object, 1, MOVE);
}

uint64_t channel_defer(Channel *channel, const Command *command) {
    size_t messages = command->kind == MESSAGES ? command->count * sizeof(Message) : 0;
    Command *copy = malloc(sizeof *copy + messages);
    if (!copy) return 0;
    *copy = *command;
    copy->next = NULL;
    if (messages) copy->messages = memcpy(copy + 1, command->messages, messages);
    pthread_mutex_lock(&channel->lock);
    *(channel->first ? &channel->last->next : &channel->first) = copy;
    channel->last = copy;
    uint64_t turn = ++channel->deferred;
    pthread_cond_broadcast(&channel->changed);
    pthread_mutex_unlock(&channel->lock);
    return turn;
}

void channel_await(Channel *channel, uint64_t turn, double seconds) {
    struct timespec end;
    clock_gettime(CLOCK_MONOTONIC, &end);
    int64_t nanoseconds = end.tv_nsec + (int64_t)(1e9 * seconds);
    end.tv_sec += nanoseconds / 1000000000;
    end.tv_nsec = nanoseconds % 1000000000;
    pthread_mutex_lock(&channel->lock);
    while ((channel->launched < turn || channel->stopped) &&
           !pthread_cond_timedwait(&channel->changed, &channel->lock, &end)) {
    }
    pthread_mutex_unlock(&channel->lock);
}

void *channel_launcher(void *given) {
    Channel *channel = given;
    int mode = CAPTURE_RELAXED;
    channel->cuda->set_context(channel->context);
    channel->cuda->exchange_capture_mode(&mode);
    pthread_mutex_lock(&channel->lock);
    while (channel->first || !channel->stopped) {
        Command *command = channel->first;
        if (!command) {
            pthread_cond_wait(&channel->changed, &channel->lock);
            continue;
        }
        channel->first = command->next;
        pthread_mutex_unlock(&channel->lock);
        if (!channel->stopped) channel_run(channel, command);
        free(command);
        pthread_mutex_lock(&channel->lock);
        channel->launched++;
        pthread_cond_broadcast(&channel->changed);
    }
    pthread_mutex_unlock(&channel->lock);
    channel->threads--;
    return NULL;
}

void channel_stop(Channel *channel) {
    pthread_mutex_lock(&channel->lock);
    channel->stopped = 1;
    pthread_cond_broadcast(&channel->changed);
    pthread_mutex_unlock(&channel->lock);
    sem_post(&channel->wake);
}

void channel_destroy(Channel *channel) {
    void *comm = __atomic_exchange_n(&channel->comm, NULL, __ATOMIC_SEQ_CST);
    if (!comm) return;
    void *before = enter_context(channel->cuda, channel->context);
    int error = channel->aborting;
    if (!error) channel->nccl->async_error(comm, &error); /* after one, destroy does nothing */
    (error ? channel->nccl->abort : channel->nccl->destroy)(comm);
    leave_context(channel->cuda, before);
}
