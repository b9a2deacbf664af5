/* Executable graphs. A launch queues the nodes one after another, and a conditional node runs its
 * bodies all at once. */
#include "standin.h"

/* A copy of a graph. */
typedef struct {
    /* In the order of their creation. The `host.data` of a conditional node is its `Branches`. */
    Op *nodes;
    /* Their indices, in the order in which they run. */
    size_t *order;
    size_t count;
    bool has_conditionals;
} Program;

typedef struct {
    const Conditional *conditional;
    Program bodies[];
} Branches;

struct CUgraphExec_st {
    Handle handle;
    /* The graph whose node handles address this one's nodes. */
    CUgraph source;
    Program program;
    Op *last_launch;
    UserObjects user_objects;
};

/* A run of such nodes takes one entry of a stream's queue. */
static bool runs_as_kernel(const Op *op) {
    enum { LARGE_FILL = 8 << 10 };
    return op->kind == KERNEL || op->kind == COPY || (op->kind == FILL && op->spans[0].width >= LARGE_FILL);
}

static void run_body(const Program *body, const Op *node) {
    for (size_t i = 0; i < body->count; i++) {
        Op op = body->nodes[body->order[i]];
        op.stream = node->stream;
        op.clock = node->clock;
        if (record_accesses(&op)) op.run(&op);
    }
}

static void run_conditional(Op *node) {
    const Branches *branches = node->host.data;
    const Conditional *conditional = branches->conditional;
    const uint32_t *value = (uint32_t *)bytes_at(conditional->handle);
    if (conditional->type == CU_GRAPH_COND_TYPE_WHILE) {
        while (*value) run_body(&branches->bodies[0], node);
        return;
    }
    uint32_t chosen = conditional->type == CU_GRAPH_COND_TYPE_IF ? !*value : *value;
    if (chosen < conditional->count) run_body(&branches->bodies[chosen], node);
}

static Program copy_program(CUgraph graph) {
    Program program = {calloc(graph->count + 1, sizeof(Op)), sort_nodes(graph), graph->count};
    for (size_t i = 0; i < graph->count; i++) {
        Op *node = memcpy(&program.nodes[i], &graph->nodes[i], sizeof *node);
        if (graph->links[i].is_added) check_node_races(graph, graph->nodes, program.order, i);
        if (node->kind != MARK) continue;
        const Conditional *conditional = node->host.data;
        Branches *branches = malloc(sizeof *branches + conditional->count * sizeof(Program));
        branches->conditional = conditional;
        for (unsigned body = 0; body < conditional->count; body++)
            branches->bodies[body] = copy_program(conditional->bodies[body]);
        node->host.data = branches;
        node->run = run_conditional;
        program.has_conditionals = true;
    }
    return program;
}

static void copy_nodes(CUgraphExec executable, CUgraph graph) {
    free(executable->program.nodes);
    free(executable->program.order);
    executable->program = copy_program(graph);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    ENTER_CONTEXT();
    TRY(check(graph, GRAPH));
    TRY(wait_to_create(context));
    *executable = create(EXECUTABLE, sizeof **executable, context);
    (*executable)->source = graph;
    (*executable)->user_objects = retain_user_objects(graph->user_objects);
    copy_nodes(*executable, graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecUpdate_v2(CUgraphExec executable, CUgraph graph, CUgraphExecUpdateResultInfo *info) {
    ENTER();
    TRY(check(executable, EXECUTABLE));
    TRY(check(graph, GRAPH));
    bool same = executable->program.count == graph->count;
    for (size_t i = 0; same && i < graph->count; i++) same = executable->program.nodes[i].kind == graph->nodes[i].kind;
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

CUresult cuGraphKernelNodeGetParams_v2(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS *p) {
    static _Thread_local void *pointers[MAX_PARAMETERS];
    ENTER();
    TRY(check(graph_of(node), GRAPH));
    Op *op = &graph_of(node)->nodes[index_of(node)];
    REQUIRE(op->kind == KERNEL);
    for (size_t i = 0; i < MAX_PARAMETERS; i++) pointers[i] = &op->kernel.arguments[i];
    /* A node keeps only its number of threads, so each counts as a block. */
    *p = (CUDA_KERNEL_NODE_PARAMS){op->kernel.function, op->kernel.threads, 1, 1, 1, 1, 1, .kernelParams = pointers};
    return CUDA_SUCCESS;
}

/* No kernel here runs in clusters. */
CUresult cuGraphKernelNodeGetAttribute(CUgraphNode node, CUkernelNodeAttrID which, CUkernelNodeAttrValue *value) {
    ENTER();
    TRY(check(graph_of(node), GRAPH));
    if (which != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) return UNMODELLED("this attribute of a node");
    memset(&value->clusterDim, 0, sizeof value->clusterDim);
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
    TRY(set_kernel(&executable->program.nodes[index_of(node)], p));
    check_node_races(executable->source, executable->program.nodes, executable->program.order, index_of(node));
    return CUDA_SUCCESS;
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) {
    ENTER();
    TRY(find_current_stream(&stream));
    if (stream->capture) return break_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return check(executable, EXECUTABLE);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    ENTER();
    TRY(find_current_stream(&stream));
    TRY(check(executable, EXECUTABLE));
    if (stream->capture) return break_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    /* Launches of one executable graph never overlap. */
    if (executable->last_launch) enqueue(stream, (Op){WAIT_EVENT, .after = executable->last_launch});
    const Program *program = &executable->program;
    for (size_t i = 0; i < program->count; i++) {
        Op op = program->nodes[program->order[i]];
        for (int j = 0; j < MAX_SPANS; j++) TRY(check_span(op.spans[j]));
        TRY(launch_memory_node(&op));
        op.shares_entry = i && runs_as_kernel(&op) && runs_as_kernel(&program->nodes[program->order[i - 1]]);
        executable->last_launch = enqueue(stream, op);
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    ENTER();
    TRY(check(executable, EXECUTABLE));
    if (executable->program.has_conditionals) TRY(wait_implicitly(executable->handle.context));
    destroy(executable);
    /* A real driver does not wait here, but keeps them until the launch has ended. */
    if (executable->user_objects.count) synchronize(executable->last_launch);
    release_user_objects(executable->user_objects);
    return CUDA_SUCCESS;
}
