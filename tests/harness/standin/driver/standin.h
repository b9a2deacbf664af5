/* A stand-in for libcuda that runs work on the CPU and objects to misuse.
 *
 * One lock guards all state. Objects are never freed and device addresses are never reused, so a
 * stale one is always recognised. A function that is not modelled is not exported.
 */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define TRY(call) do { CUresult result_ = (call); if (result_) return result_; } while (0)
#define REQUIRE(condition) do { if (!(condition)) return CUDA_ERROR_INVALID_VALUE; } while (0)
#define APPEND(array, length, value) \
    ((array) = realloc((array), ((length) + 1) * sizeof *(array)), (array)[(length)++] = (value))

enum { DEVICES = 2, LANES = 128, MAX_PARAMETERS = 5, MAX_SPANS = 3 };
#define DEVICE_BYTES ((size_t)1 << 30)

/* control.c: what tests set and read */

typedef enum { RUNNING, ON_DEMAND, HELD } Pace;

typedef struct {
    Pace pace;
    int version;
    bool late_pageable_copies, early_host_functions, stalls_calls;
    uint64_t waits_to_ignore, waits_before_ignoring;
    uint64_t device_waits;
    struct { bool set; int value; } attributes[CU_DEVICE_ATTRIBUTE_MAX];
} Settings;
extern Settings settings;

/* Reports misuse. That ends the process, unless the test has said that it expects some. */
CUresult object(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define UNMODELLED(what) object("%s: %s is not modelled", __func__, what)

/* Begins each driver function: locks until it returns, counts the call, and fails it on demand. */
#define ENTER() \
    __attribute__((cleanup(leave), unused)) CUresult entered_ = enter(__func__); \
    TRY(entered_)
CUresult enter(const char *name);
void leave(CUresult *);
extern __thread const char *this_call;
extern __thread bool in_host_function;
extern bool initialised;

void lock(void);
void unlock(void);
/* Gives up the lock until `notify`, or for some microseconds if that is not 0. */
void pause_for(long microseconds);
void notify(void);

typedef enum { CONTEXT, STREAM, EVENT, POOL, MEMORY, PINNED, MODULE, GRAPH, EXECUTABLE, KINDS } Kind;
extern int64_t live[KINDS];

/* The first member of each object. */
typedef struct {
    Kind kind;
    bool destroyed;
    CUcontext context;
} Handle;
void *create(Kind kind, size_t size, CUcontext context);
void destroy(void *handle);
/* Fails unless the handle is live, of this kind, and its context has not faulted. */
CUresult check(const void *handle, Kind kind);

/* context.c */

struct CUctx_st {
    Handle handle;
    int device, retains;
    CUresult fault;
    bool peers[DEVICES];
    /* How many streams it has, without those of its green contexts. */
    int streams;
    /* The last wait for a value that any of its streams was given. */
    struct Op *last_wait;
    size_t limits[CU_LIMIT_MAX];
    CUfunc_cache cache_config;
};
extern struct CUctx_st primaries[DEVICES];
CUresult get_current(CUcontext *context);
/* `ENTER`, for a function that works on the current `context`. */
#define ENTER_CONTEXT() ENTER(); CUcontext context; TRY(get_current(&context))
/* `check`, and the handle's context must be current. */
CUresult check_current(const void *handle, Kind kind);
int attribute(CUdevice_attribute which);

/* race.c: vector clocks */

/* For each stream, how many of its operations are known to have finished. */
typedef struct { uint32_t ticks[LANES]; } Clock;
/* What the host has learnt. It is shared by all threads, whose own locks cannot be seen. */
extern Clock host_clock;
void join(Clock *into, const Clock *other);

typedef struct {
    CUdeviceptr start;
    size_t width, rows, pitch;
    bool writes;
} Span;
static inline Span span(CUdeviceptr start, size_t bytes, bool writes) {
    return (Span){start, bytes, 1, bytes, writes};
}
static inline size_t extent(Span s) { return s.rows ? (s.rows - 1) * s.pitch + s.width : 0; }

typedef struct Op Op;
/* Objects if the operation's memory is gone, or an earlier use of it is not ordered before. */
bool record_accesses(const Op *op);
/* Objects if two nodes of a graph, which no edges order, conflict. */
void check_unordered_nodes(const Op *a, const Op *b);

/* memory.c, pool.c and vmm.c */

typedef enum { PLAIN, POOLED, MANAGED, HOST, GLOBAL, VIRTUAL, IMPORTED } Origin;
typedef struct {
    Origin origin;
    CUdeviceptr start;
    size_t size;
    unsigned char *bytes;
    CUcontext context;
    CUmemoryPool pool;
    bool free_queued, freed;
    /* A graph's node allocates it. It is live from a launch of that node to a free. */
    bool is_of_graph, is_live_in_graph;
    struct Access *accesses;
    size_t access_count;
    /* The clock that each signal word hands to the streams that wait on it. */
    struct Word *words;
    size_t word_count;
    /* What is mapped in a `VIRTUAL` one. */
    struct Mapping *mappings;
    size_t mapping_count;
} Region;
Region *add_device_region(Origin origin, void *bytes, size_t size, size_t alignment, CUcontext context);
Region *new_region(Origin origin, size_t size, CUcontext context);
void release_region(Region *region);
/* Null for pageable memory. */
Region *find_region(CUdeviceptr address);
unsigned char *bytes_at(CUdeviceptr address);
/* Objects unless the span lies within one allocation that has not been freed. */
CUresult check_span(Span span);
bool reachable(const Region *region, CUcontext from);
extern size_t bytes_taken[DEVICES];
/* Objects unless the host knows that each use has finished, those by other devices too. */
void check_unused(const Region *region);
void check_part_unused(const Region *region, CUdeviceptr start, CUdeviceptr end);
/* False if the region is virtual, and a part of the span has no usable memory behind it. */
bool is_mapped(const Region *region, Span span);
bool is_mapped_for(const Region *range, int device);

struct CUmemPoolHandle_st {
    Handle handle;
    int device;
    bool peers[DEVICES];
    uint64_t used, freeing, reserved, used_high, reserved_high, threshold;
    bool is_closing;
};
/* Does the books for a node that is being launched. It fails if the node's memory is live already. */
CUresult launch_memory_node(const Op *node);
void trim_pools_to_thresholds(const Clock *reached);

/* schedule.c: queues of operations */

typedef enum { MARK, WAIT_EVENT, WAIT_VALUE, WRITE_VALUE, COPY, FILL, KERNEL, HOST_FUNCTION,
               ALLOCATE, FREE } OpKind;

struct Op {
    OpKind kind;
    const char *call;
    CUstream stream;
    Op *next;
    /* Until it has run, what the host knew when it was queued. */
    Clock clock;
    bool done;
    /* Not a graph node of its own: a later part of a batch. */
    bool continues;
    /* The record of an event that keeps time. */
    bool is_timed;
    /* When it ran, by the host's clock. */
    double milliseconds;
    /* In a graph, it needs no entry of the stream's queue besides that of the node before. */
    bool shares_entry;
    /* Device work that comes right after a host function. */
    bool waits_for_host;
    /* A wait of any stream that comes before it in the one hardware queue, if there is only one. */
    Op *behind;
    Span spans[MAX_SPANS];
    void (*run)(Op *);
    union {
        Op *after;
        struct { CUdeviceptr address; uint64_t value; unsigned size, test; } word;
        struct { Span to, from; void *staged; } copy;
        struct { uint32_t value; unsigned size; } fill;
        struct { CUfunction function; size_t threads; uint64_t arguments[MAX_PARAMETERS]; } kernel;
        struct { CUhostFn function; void *data; bool wanted; } host;
    };
};

/* The nodes that a stream's next captured one follows. */
typedef struct {
    CUgraphNode *nodes;
    size_t count;
} Frontier;

struct CUstream_st {
    Handle handle;
    /* -1 until it has work. */
    int lane;
    int priority;
    /* The count of streams in its primary or green context. */
    int *count;
    CUaccessPolicyWindow window;
    /* What its queue holds, of the two kinds that are limited. */
    int entries, host_waits;
    bool ends_in_host_function, is_per_thread;
    unsigned long long id;
    Op *head, *tail;
    Clock clock;
    CUgraph capture;
    Frontier frontier;
};
extern CUstream lanes[LANES];

/* Gives the stream a lane, if it has none. */
void assign_lane(CUstream stream);
/* Making a stream or a graph may wait for the device. With STANDIN_CREATIONS_WAIT set, it always does. */
CUresult wait_to_create(CUcontext context);
/* Whether an environment variable has this value. */
bool is_set_to(const char *variable, const char *value);
CUresult create_stream_in(CUcontext context, int *count, CUstream *stream, unsigned flags, int priority);
/* Queues a copy of the operation, or adds it to the stream's capture. */
Op *enqueue(CUstream stream, Op op);
CUresult synchronize(Op *op);
CUresult query(Op *op);
CUresult synchronize_context(CUcontext context);
/* For calls that wait for the whole device as a side effect: objects if that could last for ever. */
CUresult wait_implicitly(CUcontext context);
void run_everything(void);
void start_device_thread(void);

/* default_streams.c */

/* Replaces a default stream's constant with the stream that it names here, and `check`s the result. */
CUresult find_stream(CUstream *stream);
/* `find_stream`, and the stream's context must be current. */
CUresult find_current_stream(CUstream *stream);
bool is_legacy(CUstream stream);
/* For the legacy stream, the capture of a per-thread stream that its work would break. */
CUgraph implicit_capture(CUstream stream);
/* Makes the legacy stream wait for the per-thread streams, or one of those for the legacy stream. */
void follow_default_streams(CUstream stream);

/* signal.c */

bool wait_is_over(const Op *op);
void run_wait(Op *op);
void run_write(Op *op);

/* texture.c */

/* Where a texture's texels lie. Objects if it has been destroyed. */
CUdeviceptr texels_of(CUtexObject texture);
/* A mipmap whose levels lie side by side in imported bytes, unless those are null. It gives the region of the first. */
CUresult map_mipmap(CUmipmappedArray *mipmap, const CUDA_ARRAY3D_DESCRIPTOR *descriptor, unsigned count,
                    unsigned char *bytes, Region **first);

/* user_object.c */

typedef struct {
    CUuserObject *all;
    size_t count;
} UserObjects;
UserObjects retain_user_objects(UserObjects objects);
void release_user_objects(UserObjects objects);

/* graph.c and executable.c */

/* The nodes that one follows directly. */
typedef struct {
    size_t *after, count;
    /* The node was added by a call, and not captured. */
    bool is_added;
} Links;

struct CUgraph_st {
    Handle handle;
    CUstream origin;
    unsigned long long id;
    CUstreamCaptureMode mode;
    bool broken;
    UserObjects user_objects;
    /* In the order of their creation. A conditional node is a `MARK` whose `host.data` is its
     * `Conditional`. */
    Op *nodes;
    Links *links;
    size_t count;
    /* The latest capture into it: its stream, and its first node. */
    CUstream segment_stream;
    size_t segment_first;
};

typedef struct {
    /* A handle is the device address of its value. */
    CUgraphConditionalHandle handle;
    CUgraphConditionalNodeType type;
    unsigned count;
    CUgraph *bodies;
} Conditional;

CUgraph graph_of(CUgraphNode node);
size_t index_of(CUgraphNode node);
/* The indices of the nodes, each after those that it follows. The caller frees them. */
size_t *sort_nodes(CUgraph graph);
Op *capture(CUstream stream, Op op);
/* Adds nodes to a frontier, and leaves out those that others of it follow. */
void extend_frontier(Frontier *frontier, const CUgraphNode *nodes, size_t count);
/* Objects if a node conflicts with one that it neither follows nor precedes. `nodes` has the graph's
 * nodes or an executable's copy, and `order` is from `sort_nodes`. */
void check_node_races(CUgraph graph, const Op *nodes, const size_t *order, size_t node);
CUresult break_capture(CUgraph graph, CUresult code);
CUgraph open_capture(CUcontext context);
/* Breaks the captures in global mode, unless this thread is relaxed. */
CUresult check_global_captures(void);

/* module.c and kernels.c */

typedef struct {
    const char *name;
    /* One letter each: a buffer of words that is `r`ead or `w`ritten, a `t`exture of words, a
     * `p`ointer that the kernel checks itself, or a 32-bit `s`calar.
     * With buffers, the last scalar is their length. */
    const char *parameters;
    void (*run)(Op *);
} Kernel;
const Kernel *find_kernel(const char *name);
CUresult kernel_op(Op *op, CUfunction function, const CUlaunchConfig *config, void **parameters,
                   void **extra);
