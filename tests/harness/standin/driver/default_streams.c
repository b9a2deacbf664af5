/* The legacy and per-thread streams. `cuda-rt` uses neither unless a case adopts it, so they exist only
 * with STANDIN_DEFAULT_STREAMS set. */
#include "standin.h"

static CUstream legacy_streams[DEVICES];
static __thread CUstream per_thread_streams[DEVICES];

CUresult find_stream(CUstream *stream) {
    bool is_per_thread = *stream == CU_STREAM_PER_THREAD;
    bool is_default = is_per_thread || !*stream || *stream == CU_STREAM_LEGACY;
    if (is_default && getenv("STANDIN_DEFAULT_STREAMS")) {
        CUcontext context;
        TRY(get_current(&context));
        CUstream *known = &(is_per_thread ? per_thread_streams : legacy_streams)[context->device];
        if (!*known) {
            *known = malloc(sizeof **known);
            **known = (struct CUstream_st){{STREAM, false, context}, .lane = -1, .id = (uintptr_t)*known,
                                           .is_per_thread = is_per_thread};
        }
        *stream = *known;
    }
    return check(*stream, STREAM);
}

CUresult find_current_stream(CUstream *stream) {
    TRY(find_stream(stream));
    return check_current(*stream, STREAM);
}

bool is_legacy(CUstream stream) { return stream == legacy_streams[stream->handle.context->device]; }

static bool are_ordered(CUstream a, CUstream b) {
    if (a->handle.context != b->handle.context) return false;
    return (is_legacy(a) && b->is_per_thread) || (a->is_per_thread && is_legacy(b));
}

CUgraph implicit_capture(CUstream stream) {
    for (int lane = 0; lane < LANES && lanes[lane]; lane++)
        if (lanes[lane]->capture && are_ordered(stream, lanes[lane])) return lanes[lane]->capture;
    return NULL;
}

void follow_default_streams(CUstream stream) {
    if (!stream->is_per_thread && !is_legacy(stream)) return;
    CUgraph broken = implicit_capture(stream);
    if (broken) break_capture(broken, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    for (int lane = 0; lane < LANES && lanes[lane]; lane++)
        if (lanes[lane]->tail && are_ordered(stream, lanes[lane]))
            enqueue(stream, (Op){WAIT_EVENT, .after = lanes[lane]->tail});
}
