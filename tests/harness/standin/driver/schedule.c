/* Runs queued operations.
 *
 * A call that waits runs only what it depends on. The device thread runs host functions, and at
 * the `RUNNING` pace everything else too, a moment later. The host learns that work has finished
 * only by asking, so running it early hides no race.
 */
#include "standin.h"

#include <pthread.h>
#include <time.h>

enum { NAP_MICROSECONDS = 500, DEADLOCK_SECONDS = 20 };
/* A stream's queue is finite, and has far less room for work that follows a host function. The sizes
 * are of the order that real drivers have. No case may rely on them. */
enum { QUEUE_ENTRIES = 1000, QUEUE_HOST_WAITS = 50 };

CUstream lanes[LANES];
static bool device_thread_is_idle;

#define EACH_STREAM(stream) \
    for (CUstream *lane_ = lanes, stream; lane_ < lanes + LANES && (stream = *lane_); lane_++)

static bool pull(Op *op);

bool is_set_to(const char *variable, const char *value) {
    const char *set = getenv(variable);
    return set && !strcmp(set, value);
}

static bool takes_entry(const Op *op) {
    bool is_free = (op->kind == MARK && !op->is_timed) || op->kind == WAIT_EVENT
                || op->kind == HOST_FUNCTION || op->kind == ALLOCATE || op->kind == FREE;
    return !is_free && !op->continues && !op->shares_entry;
}

/* Blocks while the stream's queue is too full for the operation. */
static void await_room(CUstream stream, const Op *op) {
    time_t deadline = time(NULL) + DEADLOCK_SECONDS;
    int divisor = is_set_to("CUDA_SCALE_LAUNCH_QUEUES", "0.25x") ? 4 : 1;
    while ((takes_entry(op) && stream->entries >= QUEUE_ENTRIES / divisor)
           || (op->waits_for_host && stream->host_waits >= QUEUE_HOST_WAITS / divisor)) {
        if (stream->handle.context->fault) {
            if (!strcmp(this_call, "cuGraphLaunch"))
                object("a fault came while cuGraphLaunch waited for room, which crashes the driver");
            return;
        }
        if (time(NULL) > deadline) return (void)object("%s is blocked on a full queue", this_call);
        if (!pull(stream->head)) pause_for(NAP_MICROSECONDS);
    }
}

Op *enqueue(CUstream stream, Op op) {
    assign_lane(stream);
    if (!op.call) op.call = this_call;
    op.stream = stream;
    if (stream->capture) return capture(stream, op);
    if (op.kind != WAIT_EVENT) follow_default_streams(stream);
    op.waits_for_host = stream->ends_in_host_function && takes_entry(&op);
    if (op.kind == HOST_FUNCTION || op.waits_for_host) stream->ends_in_host_function = !op.waits_for_host;
    await_room(stream, &op);
    stream->entries += takes_entry(&op);
    stream->host_waits += op.waits_for_host;
    op.clock = host_clock;
    CUcontext context = stream->handle.context;
    op.behind = is_set_to("CUDA_DEVICE_MAX_CONNECTIONS", "1") ? context->last_wait : NULL;
    Op *queued = malloc(sizeof op);
    *queued = op;
    if (op.kind == WAIT_VALUE) context->last_wait = queued;
    if (stream->head) stream->tail->next = queued;
    else stream->head = queued;
    stream->tail = queued;
    if (device_thread_is_idle) notify();
    if (op.kind == HOST_FUNCTION && settings.early_host_functions) synchronize(queued);
    return queued;
}

static bool has_work(CUstream stream) { return stream->head && !stream->handle.context->fault; }

static void begin(Op *op) {
    join(&op->clock, &op->stream->clock);
    if (op->kind == WAIT_EVENT) join(&op->clock, &op->after->clock);
    op->clock.ticks[op->stream->lane]++;
}

static void finish(Op *op) {
    if (op->stream->handle.context->fault) return;
    op->done = true;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    op->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    op->stream->entries -= takes_entry(op);
    op->stream->host_waits -= op->waits_for_host;
    op->stream->clock = op->clock;
    op->stream->head = op->next;
}

/* Runs a stream's next operation if it is ready. A host function is left to the device thread. */
static bool step(CUstream stream) {
    if (!has_work(stream)) return false;
    Op *op = stream->head;
    if (op->behind && !op->behind->done) return false;
    if (op->kind == WAIT_EVENT && !op->after->done) return false;
    if (op->kind == WAIT_VALUE && !wait_is_over(op)) return false;
    if (op->kind == HOST_FUNCTION) {
        op->host.wanted = true;
        return false;
    }
    begin(op);
    if (record_accesses(op) && op->run) op->run(op);
    finish(op);
    return true;
}

static bool step_each(void) {
    bool moved = false;
    EACH_STREAM(stream) moved |= step(stream);
    return moved;
}

/* Runs what the operation depends on, as far as it can go now. */
static bool pull(Op *op) {
    while (!op->done) {
        if (settings.pace == HELD || !has_work(op->stream)) return false;
        Op *head = op->stream->head;
        if (step(op->stream)) continue;
        if (head->behind && !head->behind->done) {
            if (!pull(head->behind)) return false;
            continue;
        }
        if (head->kind == WAIT_EVENT ? !pull(head->after) : head->kind != WAIT_VALUE || !step_each())
            return false;
    }
    return true;
}

static CUresult observe(Op *op) {
    TRY(op->stream->handle.context->fault);
    if (!op->done) return CUDA_ERROR_NOT_READY;
    join(&host_clock, &op->clock);
    return CUDA_SUCCESS;
}

/* The first query of unfinished work says so, which makes callers take their slow path. */
CUresult query(Op *op) {
    if (!op) return CUDA_SUCCESS;
    CUresult result = observe(op);
    pull(op);
    return result;
}

CUresult synchronize(Op *op) {
    if (!op) return CUDA_SUCCESS;
    time_t deadline = time(NULL) + DEADLOCK_SECONDS;
    while (!pull(op) && !op->stream->handle.context->fault) {
        if (time(NULL) > deadline) return object("%s is deadlocked", this_call);
        pause_for(NAP_MICROSECONDS);
    }
    trim_pools_to_thresholds(&op->clock);
    return observe(op);
}

CUresult synchronize_context(CUcontext context) {
    settings.device_waits++;
    EACH_STREAM(stream)
        if (stream->handle.context == context) TRY(synchronize(stream->tail));
    return context->fault;
}

static bool host_function_is_due(void) {
    EACH_STREAM(stream)
        if (has_work(stream) && stream->head->kind == HOST_FUNCTION) return true;
    return false;
}

void run_everything(void) {
    do {
        while (step_each()) {}
        if (host_function_is_due()) pause_for(NAP_MICROSECONDS);
    } while (host_function_is_due() || step_each());
}

CUresult wait_implicitly(CUcontext context) {
    TRY(context->fault);
    if (settings.pace != HELD) run_everything();
    EACH_STREAM(stream)
        if (stream->handle.context == context && has_work(stream))
            return object("%s would block behind a closed wait or held work", this_call);
    return synchronize_context(context);
}

static void call_host(Op *op) {
    in_host_function = true;
    unlock();
    op->host.function(op->host.data);
    lock();
    in_host_function = false;
    op->host.function = NULL;
}

static void run_host_function(Op *op) {
    begin(op);
    join(&host_clock, &op->clock);
    call_host(op);
    finish(op);
    notify();
}

/* A CUDA 13.2 driver runs the queued host functions even after a fault. */
static void call_hosts_after_fault(CUstream stream) {
    if (settings.version < 13020) return;
    for (Op *op = stream->head; op; op = op->next)
        if (op->kind == HOST_FUNCTION && op->host.function) call_host(op);
}

static void *device_thread(void *unused) {
    lock();
    for (;;) {
        EACH_STREAM(stream)
            if (stream->handle.context->fault) call_hosts_after_fault(stream);
        device_thread_is_idle = true;
        EACH_STREAM(stream) device_thread_is_idle &= !has_work(stream);
        if (device_thread_is_idle) pause_for(0);
        device_thread_is_idle = false;
        pause_for(NAP_MICROSECONDS);
        while (settings.pace == RUNNING && step_each()) {}
        EACH_STREAM(stream) {
            Op *op = stream->head;
            if (has_work(stream) && op->kind == HOST_FUNCTION && op->host.wanted) run_host_function(op);
        }
    }
    return NULL;
}

void start_device_thread(void) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, device_thread, NULL)) abort();
    pthread_detach(thread);
}
