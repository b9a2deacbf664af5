// The model's sizes on this rank are macros: see kernels.rs. Each block has THREADS threads, and
// works on row `blockIdx.x`.
#include <cuda_bf16.h>
#include <math.h>

using bf16 = __nv_bfloat16;

struct Token {
    unsigned id, position;
    unsigned table; // Where its sequence's pages start in the page table.
};

constexpr size_t QKV = (HEADS + 2 * KV_HEADS) * HEAD_SIZE;

// Reduces over each group of WIDTH lanes, which all get the result.
template <int WIDTH, class T, class F> __device__ T reduce_lanes(T x, F combine) {
    for (int step = WIDTH / 2; step > 0; step /= 2) x = combine(x, __shfl_xor_sync(~0u, x, step));
    return x;
}

// A kernel may call this once for each `F`.
template <class T, class F> __device__ T reduce_block(T x, F combine) {
    __shared__ T warps[THREADS / 32];
    x = reduce_lanes<32>(x, combine);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    return reduce_lanes<THREADS / 32>(warps[threadIdx.x % (THREADS / 32)], combine);
}

__device__ float add(float a, float b) { return a + b; }

// The cache is [page][layer][key-value head][place in the page][key, value][HEAD_SIZE].
__device__ size_t key_offset(const unsigned *pages, size_t layer, int head, unsigned position) {
    size_t page = pages[position / PAGE];
    return (((page * LAYERS + layer) * KV_HEADS + head) * PAGE + position % PAGE) * 2 * HEAD_SIZE;
}

extern "C" __global__ void embed(float *x, const bf16 *embedding, const Token *tokens) {
    size_t row = blockIdx.x, id = tokens[row].id;
    for (int i = threadIdx.x; i < HIDDEN; i += THREADS) x[row * HIDDEN + i] = embedding[id * HIDDEN + i];
}

// Normalises the `rows` of x, or all if that is null.
extern "C" __global__ void rms_norm(bf16 *out, const float *x, const unsigned *rows,
                                    const bf16 *weight, float epsilon) {
    out += size_t(blockIdx.x) * HIDDEN;
    x += size_t(rows ? rows[blockIdx.x] : blockIdx.x) * HIDDEN;
    float squares = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < HIDDEN; i += THREADS) squares += x[i] * x[i];
    float scale = rsqrtf(reduce_block(squares, add) / HIDDEN + epsilon);
#pragma unroll 8
    for (int i = threadIdx.x; i < HIDDEN; i += THREADS) out[i] = x[i] * scale * float(weight[i]);
}

// Rotates the queries in place, and puts the rotated keys and the values in the cache. Along y, the
// grid has a thread for each pair of elements.
extern "C" __global__ void rotate(float *qkv, bf16 *cache, const Token *tokens, const unsigned *pages,
                                  const float *frequencies, size_t layer) {
    constexpr int HALF = HEAD_SIZE / 2;
    int pair = blockIdx.y * THREADS + threadIdx.x, head = pair / HALF, i = pair % HALF;
    if (pair >= QKV / 2) return;
    Token token = tokens[blockIdx.x];
    float *x = qkv + blockIdx.x * QKV + head * HEAD_SIZE + i, sine = 0, cosine = 1;
    bool is_value = head >= HEADS + KV_HEADS;
    if (!is_value) sincosf(token.position * frequencies[i], &sine, &cosine);
    float first = x[0] * cosine - x[HALF] * sine, second = x[HALF] * cosine + x[0] * sine;
    if (head < HEADS) {
        x[0] = first, x[HALF] = second;
    } else {
        cache += key_offset(pages + token.table, layer, (head - HEADS) % KV_HEADS, token.position);
        cache += is_value * HEAD_SIZE + i;
        cache[0] = first, cache[HALF] = second;
    }
}

struct alignas(16) Eight {
    bf16 at[8];
};

// Attention of one token's head `blockIdx.y` to its sequence so far. Groups of lanes take the
// positions in turn, each with a running softmax of its own, and are merged at the end.
extern "C" __global__ void attend(bf16 *out, const float *qkv, const bf16 *cache, const Token *tokens,
                                  const unsigned *pages, size_t layer) {
    constexpr int LANES = HEAD_SIZE / 8, GROUPS = THREADS / LANES;
    int head = blockIdx.y, group = threadIdx.x / LANES, first = threadIdx.x % LANES * 8;
    Token token = tokens[blockIdx.x];
    qkv += blockIdx.x * QKV + head * HEAD_SIZE + first;
    float query[8], sum[8] = {}, total = 0, top = -1e30f;
    for (int i = 0; i < 8; i++) query[i] = qkv[i] * rsqrtf(HEAD_SIZE);

    // All lanes make the same number of rounds, as the shuffles require.
    for (unsigned start = 0; start <= token.position; start += GROUPS) {
        unsigned position = min(start + group, token.position);
        size_t offset = key_offset(pages + token.table, layer, head / (HEADS / KV_HEADS), position);
        auto *entry = reinterpret_cast<const Eight *>(cache + offset + first);
        Eight key = entry[0], value = entry[LANES];
        float score = 0;
        for (int i = 0; i < 8; i++) score += query[i] * float(key.at[i]);
        score = reduce_lanes<LANES>(score, add);
        if (start + group > token.position) score = -INFINITY;
        float next = fmaxf(top, score), old = __expf(top - next), weight = __expf(score - next);
        top = next, total = total * old + weight;
        for (int i = 0; i < 8; i++) sum[i] = sum[i] * old + weight * float(value.at[i]);
    }

    __shared__ float sums[GROUPS][HEAD_SIZE], totals[GROUPS];
    float scale = __expf(top - reduce_block(top, [](float a, float b) { return fmaxf(a, b); }));
    for (int i = 0; i < 8; i++) sums[group][first + i] = sum[i] * scale;
    if (first == 0) totals[group] = total * scale;
    __syncthreads();
    if (threadIdx.x >= HEAD_SIZE) return;
    float above = 0, below = 0;
    for (int i = 0; i < GROUPS; i++) above += sums[i][threadIdx.x], below += totals[i];
    out[(size_t(blockIdx.x) * HEADS + head) * HEAD_SIZE + threadIdx.x] = above / below;
}

// Along y, the grid has a thread for each element.
extern "C" __global__ void swiglu(bf16 *out, const float *gate_up) {
    size_t row = blockIdx.x, i = blockIdx.y * THREADS + threadIdx.x;
    if (i >= INTERMEDIATE) return;
    float gate = gate_up[2 * row * INTERMEDIATE + i], up = gate_up[(2 * row + 1) * INTERMEDIATE + i];
    out[row * INTERMEDIATE + i] = gate / (1 + expf(-gate)) * up;
}

// The first of the greatest logits.
extern "C" __global__ void argmax(unsigned *out, const float *logits) {
    logits += size_t(blockIdx.x) * VOCABULARY;
    float top = -INFINITY;
    unsigned best = 0;
#pragma unroll 16
    for (unsigned i = threadIdx.x; i < VOCABULARY; i += THREADS) {
        if (logits[i] > top) top = logits[i], best = i;
    }
    float greatest = reduce_block(top, [](float a, float b) { return fmaxf(a, b); });
    best = reduce_block(top == greatest ? best : ~0u, [](unsigned a, unsigned b) { return min(a, b); });
    if (threadIdx.x == 0) out[blockIdx.x] = best;
}
