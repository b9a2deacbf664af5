/* The lock, the counters, and the `standin_*` functions through which tests steer the driver. */
#include "standin.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

Settings settings = {.version = CUDA_VERSION};
int64_t live[KINDS];
bool initialised;
__thread const char *this_call;
__thread bool in_host_function;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static bool forked;

static struct { const char *name; uint64_t count; } calls[256];
static struct { char name[128]; uint64_t countdown, repeats; CUresult code; const char *victim; } failure;
static struct { bool expected; char first[512]; } objections;

void lock(void) { pthread_mutex_lock(&mutex); }
void unlock(void) { pthread_mutex_unlock(&mutex); }
void notify(void) { pthread_cond_broadcast(&changed); }

void pause_for(long microseconds) {
    if (!microseconds) {
        pthread_cond_wait(&changed, &mutex);
        return;
    }
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += microseconds * 1000;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_cond_timedwait(&changed, &mutex, &until);
}

static void after_fork(void) {
    forked = initialised;
    unlock();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, after_fork); }

CUresult object(const char *format, ...) {
    char message[sizeof objections.first];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (!objections.expected) {
        fprintf(stderr, "the stand-in driver objects: %s\n", message);
        _exit(70);
    }
    if (!objections.first[0]) strcpy(objections.first, message);
    return CUDA_ERROR_INVALID_VALUE;
}

static bool has_any(const char *name, const char *const *words, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strstr(name, words[i])) return true;
    return false;
}

/* Whether a thread must be relaxed to make a call while another captures in global mode. */
static bool is_unsafe_in_capture(const char *name) {
    static const char *const words[] = {"Query", "Synchronize", "MemAlloc", "MemFree", "Unregister",
                                        "Unload", "TrimTo", "ExecDestroy", "PoolDestroy", "CtxSetLimit",
                                        "CtxSetCacheConfig"};
    return has_any(name, words, COUNT(words));
}

/* Whether a call undoes another. If one of these failed, nothing could balance. */
static bool cleans_up(const char *name) {
    static const char *const words[] = {"Destroy", "Free", "Release", "Unload", "Unregister", "Unmap", "Close", "Pop",
                                        "ExchangeStreamCaptureMode"};
    return has_any(name, words, COUNT(words));
}

CUresult enter(const char *name) {
    lock();
    while (settings.stalls_calls) pause_for(0);
    this_call = name;
    size_t i = 0;
    while (calls[i].name && calls[i].name != name) i++;
    calls[i].name = name;
    calls[i].count++;

    if (in_host_function) return object("%s was called from a host function", name);
    bool needs_init = strcmp(name, "cuInit") && strcmp(name, "cuDriverGetVersion");
    if (forked || (needs_init && !initialised)) return CUDA_ERROR_NOT_INITIALIZED;
    bool matches = failure.name[0] ? strstr(failure.name, name) != NULL : !cleans_up(name);
    if (failure.countdown && matches && !--failure.countdown) {
        failure.victim = name;
        failure.countdown = --failure.repeats > 0;
        return failure.code;
    }
    return is_unsafe_in_capture(name) ? check_global_captures() : CUDA_SUCCESS;
}

void leave(CUresult *result) { unlock(); }

void *create(Kind kind, size_t size, CUcontext context) {
    Handle *handle = calloc(1, size);
    *handle = (Handle){kind, false, context};
    live[kind]++;
    return handle;
}

void destroy(void *pointer) {
    Handle *handle = pointer;
    handle->destroyed = true;
    live[handle->kind]--;
}

CUresult check(const void *pointer, Kind kind) {
    const Handle *handle = pointer;
    if ((uintptr_t)pointer < 4096) return object("%s got a null or default handle", this_call);
    if (handle->kind != kind) return object("%s got a handle of the wrong kind", this_call);
    if (handle->destroyed) return object("%s got a destroyed handle", this_call);
    if (!handle->context) return CUDA_SUCCESS;
    if (!handle->context->retains) return object("%s got a handle whose context is gone", this_call);
    return handle->context->fault;
}

#define LOCKED() __attribute__((cleanup(leave), unused)) CUresult locked_ = (lock(), CUDA_SUCCESS)

void standin_pace(Pace pace) {
    LOCKED();
    settings.pace = pace;
    notify();
}

void standin_run(void) {
    LOCKED();
    run_everything();
}

void standin_version(int version) {
    LOCKED();
    settings.version = version;
}

void standin_attribute(CUdevice_attribute which, int value) {
    LOCKED();
    settings.attributes[which].set = true;
    settings.attributes[which].value = value;
}

void standin_late_pageable_copies(void) {
    LOCKED();
    settings.late_pageable_copies = true;
}

void standin_early_host_functions(void) {
    LOCKED();
    settings.early_host_functions = true;
}

void standin_stall_calls(bool stalls) {
    LOCKED();
    settings.stalls_calls = stalls;
    notify();
}

void standin_ignore_waits(uint64_t after, uint64_t count) {
    LOCKED();
    settings.waits_before_ignoring = after;
    settings.waits_to_ignore = count;
}

void standin_fault(int device, CUresult code) {
    LOCKED();
    primaries[device].fault = code;
}

void standin_fail(const char *name, uint64_t nth, uint64_t repeats, CUresult code) {
    LOCKED();
    snprintf(failure.name, sizeof failure.name, "%s", name);
    failure.countdown = nth;
    failure.repeats = repeats;
    failure.code = code;
    failure.victim = NULL;
}

const char *standin_stop_failing(void) {
    LOCKED();
    failure.countdown = 0;
    return failure.victim;
}

uint64_t standin_calls(const char *part_of_name) {
    LOCKED();
    uint64_t total = 0;
    for (size_t i = 0; calls[i].name; i++)
        if (strstr(calls[i].name, part_of_name)) total += calls[i].count;
    return total;
}

uint64_t standin_device_waits(void) {
    LOCKED();
    return settings.device_waits;
}

uint64_t standin_pending(void) {
    LOCKED();
    uint64_t total = 0;
    for (int lane = 0; lane < LANES && lanes[lane]; lane++)
        for (Op *op = lanes[lane]->head; op; op = op->next) total += op->spans[0].rows != 0;
    return total;
}

int64_t standin_live(Kind kind) {
    LOCKED();
    return live[kind];
}

void standin_expect_objections(void) {
    LOCKED();
    objections.expected = true;
    objections.first[0] = 0;
}

const char *standin_objection(void) {
    LOCKED();
    return objections.first[0] ? objections.first : NULL;
}
