/* Arrays of one row, and the textures, surfaces and tensor maps that describe memory. */
#include "standin.h"

enum { MOST_LEVELS = 16 };

struct CUarray_st {
    Handle handle;
    Region *region;
    /* The objects over it, which must be destroyed first. */
    int objects;
};

struct CUmipmappedArray_st {
    Handle handle;
    CUarray levels[MOST_LEVELS];
    unsigned count;
};

typedef struct {
    Handle handle;
    CUdeviceptr start;
    CUarray array;
} Object;

/* With `imported` null, it has memory of its own. */
static CUresult new_array(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *d, unsigned level, void *imported,
                          CUcontext context) {
    if (d->Height > 1 || d->Depth || d->Format != CU_AD_FORMAT_UNSIGNED_INT32 || d->NumChannels != 1)
        return UNMODELLED("an array that is not one row of words");
    *array = create(MEMORY, sizeof **array, context);
    size_t size = (d->Width >> level) * sizeof(uint32_t);
    (*array)->region = imported ? add_device_region(IMPORTED, imported, size, sizeof(uint32_t), context)
                                : new_region(PLAIN, size, context);
    return CUDA_SUCCESS;
}

static void free_array(CUarray array) {
    if (array->objects) object("%s: a texture or surface is still over the array", this_call);
    check_unused(array->region);
    release_region(array->region);
    live[MEMORY]--;
    destroy(array);
}

CUresult cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *descriptor) {
    ENTER_CONTEXT();
    return new_array(array, descriptor, 0, NULL, context);
}

CUresult cuArrayDestroy(CUarray array) {
    ENTER();
    TRY(check_current(array, MEMORY));
    TRY(wait_implicitly(array->handle.context));
    free_array(array);
    return CUDA_SUCCESS;
}

CUresult map_mipmap(CUmipmappedArray *mipmap, const CUDA_ARRAY3D_DESCRIPTOR *descriptor, unsigned count,
                    unsigned char *bytes, Region **first) {
    CUcontext context;
    TRY(get_current(&context));
    REQUIRE(count && count <= MOST_LEVELS);
    *mipmap = create(MEMORY, sizeof **mipmap, context);
    (*mipmap)->count = count;
    for (unsigned i = 0; i < count; i++) {
        TRY(new_array(&(*mipmap)->levels[i], descriptor, i, bytes, context));
        if (bytes) bytes += (*mipmap)->levels[i]->region->size;
    }
    *first = (*mipmap)->levels[0]->region;
    return CUDA_SUCCESS;
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *mipmap, const CUDA_ARRAY3D_DESCRIPTOR *descriptor, unsigned count) {
    ENTER();
    Region *first;
    return map_mipmap(mipmap, descriptor, count, NULL, &first);
}

CUresult cuMipmappedArrayGetLevel(CUarray *array, CUmipmappedArray mipmap, unsigned level) {
    ENTER();
    TRY(check_current(mipmap, MEMORY));
    REQUIRE(level < mipmap->count);
    *array = mipmap->levels[level];
    return CUDA_SUCCESS;
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray mipmap) {
    ENTER();
    TRY(check_current(mipmap, MEMORY));
    TRY(wait_implicitly(mipmap->handle.context));
    for (unsigned i = 0; i < mipmap->count; i++) free_array(mipmap->levels[i]);
    destroy(mipmap);
    return CUDA_SUCCESS;
}

static void run_copy(Op *op) { memcpy(bytes_at(op->copy.to.start), bytes_at(op->copy.from.start), op->copy.to.width); }

CUresult cuMemcpy3DAsync_v2(const CUDA_MEMCPY3D *c, CUstream stream) {
    ENTER();
    TRY(find_current_stream(&stream));
    if (c->Height != 1 || c->Depth != 1 || !c->dstArray == !c->srcArray) return UNMODELLED("this copy");
    TRY(check_current(c->dstArray ? c->dstArray : c->srcArray, MEMORY));
    Span to = span((c->dstArray ? c->dstArray->region->start : c->dstDevice) + c->dstXInBytes, c->WidthInBytes, true);
    Span from = span((c->srcArray ? c->srcArray->region->start : c->srcDevice) + c->srcXInBytes, c->WidthInBytes, false);
    TRY(check_span(to));
    TRY(check_span(from));
    enqueue(stream, (Op){COPY, .spans = {to, from}, .run = run_copy, .copy = {to, from}});
    return CUDA_SUCCESS;
}

static CUresult new_object(unsigned long long *handle, const CUDA_RESOURCE_DESC *d) {
    CUcontext context;
    TRY(get_current(&context));
    CUarray array = d->resType == CU_RESOURCE_TYPE_ARRAY ? d->res.array.hArray
                  : d->resType == CU_RESOURCE_TYPE_MIPMAPPED_ARRAY ? d->res.mipmap.hMipmappedArray->levels[0]
                  : NULL;
    if (array) TRY(check_current(array, MEMORY));
    Object *made = create(MEMORY, sizeof *made, context);
    /* Linear and pitched memory have their address in the same place. */
    *made = (Object){made->handle, array ? array->region->start : d->res.linear.devPtr, array};
    if (array) array->objects++;
    *handle = (uintptr_t)made;
    return CUDA_SUCCESS;
}

static CUresult destroy_object(unsigned long long handle) {
    Object *made = (Object *)handle;
    TRY(check_current(made, MEMORY));
    if (made->array) made->array->objects--;
    destroy(made);
    return CUDA_SUCCESS;
}

CUresult cuTexObjectCreate(CUtexObject *texture, const CUDA_RESOURCE_DESC *source, const CUDA_TEXTURE_DESC *sampling,
                           const CUDA_RESOURCE_VIEW_DESC *view) {
    ENTER();
    return new_object(texture, source);
}

CUresult cuSurfObjectCreate(CUsurfObject *surface, const CUDA_RESOURCE_DESC *source) {
    ENTER();
    return new_object(surface, source);
}

CUresult cuTexObjectDestroy(CUtexObject texture) {
    ENTER();
    return destroy_object(texture);
}

CUresult cuSurfObjectDestroy(CUsurfObject surface) {
    ENTER();
    return destroy_object(surface);
}

CUdeviceptr texels_of(CUtexObject texture) {
    const Object *made = (const Object *)texture;
    if (made->handle.destroyed) object("a kernel uses a texture that has been destroyed");
    return made->start;
}

CUresult cuDeviceGetTexture1DLinearMaxWidth(size_t *width, CUarray_format format, unsigned channels, CUdevice device) {
    ENTER();
    *width = 1 << 28;
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *tile,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    ENTER_CONTEXT();
    REQUIRE((uintptr_t)map % 64 == 0);
    /* The second word has every bit set, so that a case sees which ones are cleared. */
    *map = (CUtensorMap){{(uintptr_t)address, UINT64_MAX}};
    return CUDA_SUCCESS;
}
