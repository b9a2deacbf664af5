/* Capture, and graphs.
 *
 * Races between a graph's own nodes are found when the capture ends. A launch then queues the
 * nodes one after another.
 */
#include "standin.h"

struct CUgraphExec_st {
    Handle handle;
    /* The graph whose node handles address this one's nodes. */
    CUgraph source;
    Op *nodes;
    size_t count;
    Op *last_launch;
};

enum { INDEX_BITS = 24 };

/* A graph's identity is its place here, plus 1. A node's handle is that and the node's index. */
static CUgraph *graphs;
static size_t graph_count;

static CUgraph graph_of(CUgraphNode node) { return graphs[((uintptr_t)node >> INDEX_BITS) - 1]; }
static size_t index_of(CUgraphNode node) { return (uintptr_t)node & ((1 << INDEX_BITS) - 1); }

static CUgraphNode node_handle(CUgraph graph, size_t index) {
    return (CUgraphNode)(uintptr_t)(graph->id << INDEX_BITS | index);
}

Op *capture(CUstream stream, Op op) {
    CUgraph graph = stream->capture;
    stream->capture_clock.ticks[stream->lane]++;
    op.clock = stream->capture_clock;
    if (!op.continues) stream->last_node = node_handle(graph, graph->count);
    APPEND(graph->nodes, graph->count, op);
    return &graph->nodes[graph->count - 1];
}

CUresult break_capture(CUgraph graph, CUresult code) {
    object("%s breaks a capture", this_call);
    graph->broken = true;
    return code;
}

CUgraph open_capture(CUcontext context) {
    for (int lane = 0; lane < LANES && lanes[lane]; lane++)
        if (lanes[lane]->capture && lanes[lane]->handle.context == context) return lanes[lane]->capture;
    return NULL;
}

static __thread CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER();
    CUstreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult check_global_captures(void) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
    for (int lane = 0; lane < LANES && lanes[lane]; lane++)
        if (lanes[lane]->capture && lanes[lane]->capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL)
            return break_capture(lanes[lane]->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    ENTER();
    TRY(check_current(stream, STREAM));
    if (mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) return UNMODELLED("this capture mode");
    if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    stream->capture = create(GRAPH, sizeof *stream->capture, NULL);
    assign_lane(stream);
    stream->capture->origin = stream;
    stream->capture->mode = mode;
    APPEND(graphs, graph_count, stream->capture);
    stream->capture->id = graph_count;
    stream->capture_clock = (Clock){0};
    return CUDA_SUCCESS;
}

/* It ends the capture even when it fails, so it cannot just return a planted failure. */
CUresult cuStreamEndCapture(CUstream stream, CUgraph *out) {
    __attribute__((cleanup(leave), unused)) CUresult planted = enter(__func__);
    *out = NULL;
    TRY(check_current(stream, STREAM));
    CUgraph graph = stream->capture;
    if (!graph) return CUDA_ERROR_ILLEGAL_STATE;
    if (graph->origin != stream) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
    CUresult result = graph->broken ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : planted;
    for (int lane = 0; lane < LANES && lanes[lane]; lane++) {
        CUstream member = lanes[lane];
        if (member->capture != graph) continue;
        if (!result && member->capture_clock.ticks[lane] > stream->capture_clock.ticks[lane])
            result = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
        member->capture = NULL;
        member->last_node = NULL;
    }
    graph->origin = NULL;
    if (result) {
        destroy(graph);
        return result;
    }
    check_graph_races(graph->nodes, graph->count);
    *out = graph;
    return CUDA_SUCCESS;
}

/* Of the stream's dependencies, only its own last node is given. */
static CUresult capture_info(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                             CUgraph *graph, const CUgraphNode **nodes, size_t *count) {
    TRY(check(stream, STREAM));
    *status = !stream->capture ? CU_STREAM_CAPTURE_STATUS_NONE
            : stream->capture->broken ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
            : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (!stream->capture) return CUDA_SUCCESS;
    if (id) *id = stream->capture->id;
    if (graph) *graph = stream->capture;
    if (nodes) *nodes = &stream->last_node;
    if (count) *count = stream->last_node != NULL;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    ENTER();
    return capture_info(stream, status, NULL, NULL, NULL, NULL);
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **nodes, size_t *count) {
    ENTER();
    return capture_info(stream, status, id, graph, nodes, count);
}

CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **nodes,
                                   const CUgraphEdgeData **edges, size_t *count) {
    static const CUgraphEdgeData plain_edge;
    ENTER();
    if (edges) *edges = &plain_edge;
    return capture_info(stream, status, id, graph, nodes, count);
}

/* The child's nodes join the parent one after another, when a stream is made to follow its node. */
CUresult cuGraphAddChildGraphNode(CUgraphNode *node, CUgraph parent, const CUgraphNode *after, size_t count,
                                  CUgraph child) {
    ENTER();
    TRY(check(parent, GRAPH));
    TRY(check(child, GRAPH));
    *node = node_handle(child, 0);
    return CUDA_SUCCESS;
}

CUresult cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode *nodes, size_t count, unsigned flags) {
    ENTER();
    TRY(check_current(stream, STREAM));
    if (!stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    CUgraph child = count == 1 ? graph_of(*nodes) : stream->capture;
    if (child == stream->capture) return UNMODELLED("a dependency that is no child graph");
    for (size_t i = 0; i < child->count; i++) enqueue(stream, child->nodes[i]);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    ENTER();
    TRY(check(graph, GRAPH));
    if (graph->origin) return object("a graph was destroyed during its capture");
    destroy(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    ENTER();
    TRY(check(graph, GRAPH));
    size_t found = 0;
    for (size_t i = 0; i < graph->count && (!nodes || found < *count); i++) {
        if (graph->nodes[i].continues) continue;
        if (nodes) nodes[found] = node_handle(graph, i);
        found++;
    }
    *count = found;
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) {
    ENTER();
    TRY(check(graph_of(node), GRAPH));
    switch (graph_of(node)->nodes[index_of(node)].kind) {
    case KERNEL: *type = CU_GRAPH_NODE_TYPE_KERNEL; break;
    case COPY: *type = CU_GRAPH_NODE_TYPE_MEMCPY; break;
    case FILL: *type = CU_GRAPH_NODE_TYPE_MEMSET; break;
    case HOST_FUNCTION: *type = CU_GRAPH_NODE_TYPE_HOST; break;
    default: *type = CU_GRAPH_NODE_TYPE_BATCH_MEM_OP;
    }
    return CUDA_SUCCESS;
}

/* Of a node's edges, only the one from the node before it on its stream is given. */
CUresult cuGraphGetEdges_v2(CUgraph graph, CUgraphNode *from, CUgraphNode *to, CUgraphEdgeData *data,
                            size_t *count) {
    ENTER();
    TRY(check(graph, GRAPH));
    CUgraphNode last[LANES] = {0};
    size_t found = 0;
    for (size_t i = 0; i < graph->count && (!from || found < *count); i++) {
        if (graph->nodes[i].continues) continue;
        CUgraphNode *before = &last[graph->nodes[i].stream->lane];
        if (*before && from) from[found] = *before, to[found] = node_handle(graph, i);
        found += *before != NULL;
        *before = node_handle(graph, i);
    }
    *count = found;
    return CUDA_SUCCESS;
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS *p) {
    ENTER();
    const Op *op = &graph_of(node)->nodes[index_of(node)];
    REQUIRE(op->kind == FILL);
    *p = (CUDA_MEMSET_NODE_PARAMS){.elementSize = op->fill.size, .width = op->spans[0].width / op->fill.size};
    return CUDA_SUCCESS;
}

static CUmemorytype memory_type(Span span) {
    Region *region = find_region(span.start);
    return region && region->origin != HOST ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D *p) {
    ENTER();
    const Op *op = &graph_of(node)->nodes[index_of(node)];
    REQUIRE(op->kind == COPY);
    *p = (CUDA_MEMCPY3D){.srcMemoryType = memory_type(op->copy.from), .dstMemoryType = memory_type(op->copy.to)};
    return CUDA_SUCCESS;
}

/* A run of such nodes takes one entry of a stream's queue. */
static bool runs_as_kernel(const Op *op) {
    enum { LARGE_FILL = 8 << 10 };
    return op->kind == KERNEL || op->kind == COPY || (op->kind == FILL && op->spans[0].width >= LARGE_FILL);
}

static void copy_nodes(CUgraphExec executable, CUgraph graph) {
    free(executable->nodes);
    executable->nodes = calloc(graph->count + 1, sizeof(Op));
    executable->count = graph->count;
    for (size_t i = 0; i < graph->count; i++) executable->nodes[i] = graph->nodes[i];
}

/* What a graph takes of the table of nodes. */
static size_t node_room(const Op *nodes, size_t count) {
    size_t kernels = 0;
    for (size_t i = 0; i < count; i++) kernels += nodes[i].kind == KERNEL;
    return kernels ? kernels + 1 : 0;
}

static CUresult take_node_room(CUcontext context, size_t room) {
    enum { STEP = 4096 };
    if (context->nodes_used + room > STEP + context->nodes_added) {
        TRY(wait_implicitly(context));
        context->nodes_added = (context->nodes_used + room - 1) / STEP * STEP;
    }
    context->nodes_used += room;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    ENTER_CONTEXT();
    TRY(check(graph, GRAPH));
    if (graph->count) TRY(take_slot(context, &context->streams));
    TRY(take_node_room(context, node_room(graph->nodes, graph->count)));
    *executable = create(EXECUTABLE, sizeof **executable, context);
    (*executable)->source = graph;
    copy_nodes(*executable, graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecUpdate_v2(CUgraphExec executable, CUgraph graph, CUgraphExecUpdateResultInfo *info) {
    ENTER();
    TRY(check(executable, EXECUTABLE));
    TRY(check(graph, GRAPH));
    bool same = executable->count == graph->count;
    for (size_t i = 0; same && i < graph->count; i++) same = executable->nodes[i].kind == graph->nodes[i].kind;
    *info = (CUgraphExecUpdateResultInfo){same ? CU_GRAPH_EXEC_UPDATE_SUCCESS : CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED};
    if (!same) return CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
    copy_nodes(executable, graph);
    return CUDA_SUCCESS;
}

static CUresult set_kernel(Op *node, const CUDA_KERNEL_NODE_PARAMS *p) {
    REQUIRE(node->kind == KERNEL);
    CUlaunchConfig config = {p->gridDimX, p->gridDimY, p->gridDimZ,
                             p->blockDimX, p->blockDimY, p->blockDimZ, p->sharedMemBytes};
    Op op;
    TRY(kernel_op(&op, p->func, &config, p->kernelParams, p->extra));
    op.stream = node->stream;
    op.clock = node->clock;
    *node = op;
    return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeSetParams_v2(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *p) {
    ENTER();
    TRY(check(graph_of(node), GRAPH));
    return set_kernel(&graph_of(node)->nodes[index_of(node)], p);
}

CUresult cuGraphExecKernelNodeSetParams_v2(CUgraphExec executable, CUgraphNode node,
                                           const CUDA_KERNEL_NODE_PARAMS *p) {
    ENTER();
    TRY(check(executable, EXECUTABLE));
    TRY(check(graph_of(node), GRAPH));
    if (graph_of(node) != executable->source)
        return object("%s: the node is not of the graph that was instantiated", this_call);
    TRY(set_kernel(&executable->nodes[index_of(node)], p));
    check_graph_races(executable->nodes, executable->count);
    return CUDA_SUCCESS;
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) {
    ENTER();
    TRY(check_current(stream, STREAM));
    if (stream->capture) return break_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return check(executable, EXECUTABLE);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    ENTER();
    TRY(check_current(stream, STREAM));
    TRY(check(executable, EXECUTABLE));
    if (stream->capture) return break_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    /* Launches of one executable graph never overlap. */
    if (executable->last_launch) enqueue(stream, (Op){WAIT_EVENT, .after = executable->last_launch});
    for (size_t i = 0; i < executable->count; i++) {
        for (int j = 0; j < MAX_SPANS; j++) TRY(check_span(executable->nodes[i].spans[j]));
        Op op = executable->nodes[i];
        op.shares_entry = i && runs_as_kernel(&op) && runs_as_kernel(&executable->nodes[i - 1]);
        executable->last_launch = enqueue(stream, op);
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    ENTER();
    TRY(check(executable, EXECUTABLE));
    executable->handle.context->streams.used -= executable->count > 0;
    executable->handle.context->nodes_used -= node_room(executable->nodes, executable->count);
    destroy(executable);
    return CUDA_SUCCESS;
}
