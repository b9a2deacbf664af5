/* Stream memory operations. A write orders what came before it ahead of the waits on its word. */
#include "standin.h"

enum { MAX_BATCH = 255, TEST_MASK = 3 };

struct Word {
    CUdeviceptr address;
    Clock clock;
};

static Region *region_of(const Op *op) {
    Region *region = find_region(op->word.address);
    if (region && !region->freed) return region;
    object("the signal at %#llx was freed before an operation on it had passed", op->word.address);
    return NULL;
}

static Clock *clock_of(Region *region, CUdeviceptr address) {
    for (size_t i = 0; i < region->word_count; i++)
        if (region->words[i].address == address) return &region->words[i].clock;
    APPEND(region->words, region->word_count, (struct Word){address});
    return &region->words[region->word_count - 1].clock;
}

bool wait_is_over(const Op *op) {
    if (!region_of(op)) return true;
    void *word = bytes_at(op->word.address);
    bool wide = op->word.size == 8;
    uint64_t wanted = op->word.value;
    uint64_t seen = wide ? __atomic_load_n((uint64_t *)word, __ATOMIC_ACQUIRE)
                         : __atomic_load_n((uint32_t *)word, __ATOMIC_ACQUIRE);
    switch (op->word.test) {
    case CU_STREAM_WAIT_VALUE_GEQ: return (wide ? (int64_t)(seen - wanted) : (int32_t)(seen - wanted)) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ: return seen == wanted;
    case CU_STREAM_WAIT_VALUE_AND: return seen & wanted;
    default: return ~(seen | wanted) & (wide ? UINT64_MAX : UINT32_MAX);
    }
}

/* The host's reads and writes of a word cannot be seen, so each that could happen is assumed. */
void run_wait(Op *op) {
    Region *region = region_of(op);
    if (!region) return;
    join(&op->clock, clock_of(region, op->word.address));
    if (region->origin == HOST) join(&op->clock, &host_clock);
}

void run_write(Op *op) {
    Region *region = region_of(op);
    if (!region) return;
    join(clock_of(region, op->word.address), &op->clock);
    if (region->origin == HOST) join(&host_clock, &op->clock);
    void *word = bytes_at(op->word.address);
    if (op->word.size == 8) __atomic_store_n((uint64_t *)word, op->word.value, __ATOMIC_RELEASE);
    else __atomic_store_n((uint32_t *)word, op->word.value, __ATOMIC_RELEASE);
}

static CUresult supported(CUdevice_attribute which) {
    return attribute(which) ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult set_word(Op *op, CUdeviceptr address, uint64_t value, bool wide) {
    op->word.address = address;
    op->word.value = wide ? value : (uint32_t)value;
    op->word.size = wide ? 8 : 4;
    if (wide) TRY(supported(CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS));
    REQUIRE(address % op->word.size == 0);
    TRY(check_span(span(address, op->word.size, false)));
    Origin origin = find_region(address)->origin;
    REQUIRE(origin != POOLED && origin != MANAGED);
    return CUDA_SUCCESS;
}

static CUresult translate(Op *op, const CUstreamBatchMemOpParams *p) {
    switch (p->operation) {
    case CU_STREAM_MEM_OP_WAIT_VALUE_32:
    case CU_STREAM_MEM_OP_WAIT_VALUE_64:
        *op = (Op){WAIT_VALUE, .run = run_wait, .word.test = p->waitValue.flags & TEST_MASK};
        if (op->word.test == CU_STREAM_WAIT_VALUE_NOR)
            TRY(supported(CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR));
        if (p->waitValue.flags & CU_STREAM_WAIT_VALUE_FLUSH)
            TRY(supported(CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES));
        return set_word(op, p->waitValue.address, p->waitValue.value64,
                        p->operation == CU_STREAM_MEM_OP_WAIT_VALUE_64);
    case CU_STREAM_MEM_OP_WRITE_VALUE_32:
    case CU_STREAM_MEM_OP_WRITE_VALUE_64:
        *op = (Op){WRITE_VALUE, .run = run_write};
        REQUIRE(!p->writeValue.flags);
        return set_word(op, p->writeValue.address, p->writeValue.value64,
                        p->operation == CU_STREAM_MEM_OP_WRITE_VALUE_64);
    case CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES:
        *op = (Op){MARK};
        return supported(CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES);
    case CU_STREAM_MEM_OP_BARRIER:
        *op = (Op){MARK};
        return CUDA_SUCCESS;
    default:
        return UNMODELLED("this operation");
    }
}

CUresult cuStreamBatchMemOp_v2(CUstream stream, unsigned count, CUstreamBatchMemOpParams *batch,
                               unsigned flags) {
    static Op ops[MAX_BATCH];
    ENTER();
    TRY(find_current_stream(&stream));
    REQUIRE(count <= MAX_BATCH && !flags);
    for (unsigned i = 0; i < count; i++) TRY(translate(&ops[i], &batch[i]));
    for (unsigned i = 0; i < count; i++) {
        ops[i].continues = i > 0;
        enqueue(stream, ops[i]);
    }
    return CUDA_SUCCESS;
}
