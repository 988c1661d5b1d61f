/* Each thread starts on its own contiguous share of a job, which keeps its reads sequential, and
 * then takes from the end of the others'. A job waits for its tasks, never for a thread: Triton
 * uses the same cores, and a thread that has lost its core must not hold up the step. */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MAX_THREADS 256
/* Longer than the gap between two ops, so that threads sleep only between steps. */
#define SPIN_NANOSECONDS 100000

/* A value to wait on: by spinning at first, then asleep. */
typedef struct {
    _Alignas(64) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Signal;

#define SIGNAL {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER}
static Signal jobs_posted = SIGNAL, jobs_ended = SIGNAL;

/* The next task in the low half and the end in the high half, so one swap claims from either end. */
static struct {
    _Alignas(64) _Atomic uint64_t range;
} shares[MAX_THREADS];

static _Alignas(64) atomic_int tasks_left;
static _Alignas(64) atomic_int threads = 1;
static Task *current_task;
static const void *current_job;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void await_change(Signal *signal, unsigned seen) {
    for (int64_t start = nanoseconds(); nanoseconds() - start < SPIN_NANOSECONDS; sched_yield())
        for (int spin = 0; spin < 256; spin++) {
            if (signal->value != seen) return;
#ifdef __x86_64__
            __builtin_ia32_pause();
#endif
        }
    pthread_mutex_lock(&signal->lock);
    signal->sleepers++;
    while (signal->value == seen) pthread_cond_wait(&signal->changed, &signal->lock);
    signal->sleepers--;
    pthread_mutex_unlock(&signal->lock);
}

static void advance(Signal *signal) {
    signal->value++;
    if (!signal->sleepers) return;
    /* A sleeper holds the lock from its last look at the value until it waits. */
    pthread_mutex_lock(&signal->lock);
    pthread_mutex_unlock(&signal->lock);
    pthread_cond_broadcast(&signal->changed);
}

static int claim(int share, bool from_front) {
    uint64_t range = shares[share].range;
    for (;;) {
        uint32_t next = (uint32_t)range, end = range >> 32;
        if (next >= end) return -1;
        uint64_t rest = from_front ? range + 1 : range - (UINT64_C(1) << 32);
        if (atomic_compare_exchange_weak(&shares[share].range, &range, rest))
            return from_front ? next : end - 1;
    }
}

static void work(int self) {
    int done = 0, count = threads;
    if (self >= count) return;
    for (int other = 0; other < count; other++)
        /* The job is read after the claim: it cannot be replaced while a claimed task is open. */
        for (int index; (index = claim((self + other) % count, other == 0)) >= 0; done++)
            current_task(current_job, index);
    if (done && atomic_fetch_sub(&tasks_left, done) == done) advance(&jobs_ended);
}

static void *worker(void *self) {
    for (;;) {
        unsigned seen = jobs_posted.value;
        work((intptr_t)self);
        await_change(&jobs_posted, seen);
    }
    return NULL;
}

void pool_use(int wanted) {
    static int started = 1;
    pthread_t thread;
    while (started < wanted && started < MAX_THREADS &&
           !pthread_create(&thread, NULL, worker, (void *)(intptr_t)started))
        started++;
    threads = wanted < started ? wanted : started;
}

void pool_run(Task *task, const void *job, int count) {
    int sharers = threads;
    if (count < 2 || sharers < 2) {
        for (int index = 0; index < count; index++) task(job, index);
        return;
    }
    unsigned ended = jobs_ended.value;
    current_task = task;
    current_job = job;
    tasks_left = count;
    for (uint64_t share = 0; share < (uint64_t)sharers; share++)
        shares[share].range = count * share / sharers | count * (share + 1) / sharers << 32;
    advance(&jobs_posted);
    work(0);
    await_change(&jobs_ended, ended);
}

void *scratch(ScratchUse use, size_t bytes) {
    static _Thread_local struct {
        void *memory;
        size_t bytes;
    } own;
    /* Jobs are made one at a time, by whichever Python thread calls, so they share one block. */
    static __typeof__(own) shared;
    __typeof__(own) *block = use == FOR_JOB ? &shared : &own;
    if (bytes > block->bytes) {
        free(block->memory);
        block->bytes = 2 * bytes;
        if (posix_memalign(&block->memory, 64, block->bytes)) {
            fputs("nereid: out of memory in a CPU kernel\n", stderr);
            abort();
        }
    }
    return block->memory;
}
