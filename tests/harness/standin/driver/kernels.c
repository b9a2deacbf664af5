/* The kernels of tests/harness/kernels.cu, for the CPU. */
#include "standin.h"

static uint32_t *buffer(const Op *op, int index) { return (uint32_t *)bytes_at(op->kernel.arguments[index]); }
static uint32_t scalar(const Op *op, int index) { return op->kernel.arguments[index]; }
static size_t length(const Op *op) { return op->spans[0].width / sizeof(uint32_t); }

static void mix(Op *op) {
    uint32_t *out = buffer(op, 0), *a = buffer(op, 1), *b = buffer(op, 2);
    for (size_t i = 0; i < length(op); i++) out[i] = a[i] * 3 + b[i] + scalar(op, 3);
}

static void stir(Op *op) {
    uint32_t *data = buffer(op, 0);
    for (size_t i = 0; i < length(op); i++) data[i] = data[i] * 5 + scalar(op, 1);
}

static void add(Op *op) {
    uint32_t *data = buffer(op, 0);
    for (size_t i = 0; i < length(op); i++) data[i] += scalar(op, 1);
}

/* The kernel of `Stream::copy_many`. Its table says what it uses. */
static void copy_tiles(Op *op) {
    const uint64_t(*tiles)[3] = (void *)buffer(op, 0);
    for (uint32_t i = 0; i < scalar(op, 1); i++) {
        Op tile = *op;
        tile.spans[0] = span(tiles[i][0], tiles[i][2], true);
        tile.spans[1] = span(tiles[i][1], tiles[i][2], false);
        if (record_accesses(&tile)) memcpy(bytes_at(tiles[i][0]), bytes_at(tiles[i][1]), tiles[i][2]);
    }
}

/* The kernel that tests a conditional's flag. */
static void set_condition(Op *op) { *buffer(op, 0) = *buffer(op, 1); }

static void fetch(Op *op) { memcpy(buffer(op, 0), bytes_at(texels_of(op->kernel.arguments[1])), op->spans[0].width); }

static void dawdle(Op *op) {}

static void crash(Op *op) { op->stream->handle.context->fault = CUDA_ERROR_ILLEGAL_ADDRESS; }

const Kernel *find_kernel(const char *name) {
    static const Kernel kernels[] = {
        {"mix", "wrrss", mix}, {"stir", "wss", stir}, {"add", "wss", add},
        {"fetch", "wts", fetch}, {"dawdle", "s", dawdle}, {"crash", "", crash}, {"cuda_rt_copy_tiles", "rs", copy_tiles},
        {"cuda_rt_set_condition", "wr", set_condition},
    };
    for (size_t i = 0; i < COUNT(kernels); i++)
        if (!strcmp(kernels[i].name, name)) return &kernels[i];
    return NULL;
}
