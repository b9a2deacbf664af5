// The kernels of the texture cases.

// The kinds of `Shape` in their order, and then other ways to read a texture.
enum Way { D1, D2, D3, LAYERED_1D, LAYERED_2D, CUBEMAP, LAYERED_CUBEMAP, FETCH, LEVEL, GATHER, GRADIENT };

struct Scene {
    cudaTextureObject_t texture;
    cudaSurfaceObject_t surface;
};

extern "C" {

// One block for each place.
__global__ void sample(float4 *out, cudaTextureObject_t t, const float4 *places, unsigned way) {
    float4 p = places[blockIdx.x], &v = out[blockIdx.x];
    switch (way) {
    case D1: v = tex1D<float4>(t, p.x); break;
    case D2: v = tex2D<float4>(t, p.x, p.y); break;
    case D3: v = tex3D<float4>(t, p.x, p.y, p.z); break;
    case LAYERED_1D: v = tex1DLayered<float4>(t, p.x, p.z); break;
    case LAYERED_2D: v = tex2DLayered<float4>(t, p.x, p.y, p.z); break;
    case CUBEMAP: v = texCubemap<float4>(t, p.x, p.y, p.z); break;
    case LAYERED_CUBEMAP: v = texCubemapLayered<float4>(t, p.x, p.y, p.z, p.w); break;
    case FETCH: v = tex1Dfetch<float4>(t, p.x); break;
    case LEVEL: v = tex2DLod<float4>(t, p.x, p.y, p.z); break;
    case GATHER: v = tex2Dgather<float4>(t, p.x, p.y, 0); break;
    case GRADIENT: v = tex2DGrad<float4>(t, p.x, p.y, make_float2(p.z, 0), make_float2(0, p.w)); break;
    }
}

// One block for each texel, which it doubles and adds its index to.
__global__ void double_up(cudaSurfaceObject_t s, unsigned way) {
    int x = blockIdx.x * sizeof(float), y = blockIdx.y, z = blockIdx.z;
    float i = (z * gridDim.y + y) * gridDim.x + blockIdx.x;
    switch (way) {
    case D1: surf1Dwrite(surf1Dread<float>(s, x) * 2 + i, s, x); break;
    case D2: surf2Dwrite(surf2Dread<float>(s, x, y) * 2 + i, s, x, y); break;
    case D3: surf3Dwrite(surf3Dread<float>(s, x, y, z) * 2 + i, s, x, y, z); break;
    case LAYERED_1D: surf1DLayeredwrite(surf1DLayeredread<float>(s, x, z) * 2 + i, s, x, z); break;
    case LAYERED_2D: surf2DLayeredwrite(surf2DLayeredread<float>(s, x, y, z) * 2 + i, s, x, y, z); break;
    case CUBEMAP: surfCubemapwrite(surfCubemapread<float>(s, x, y, z) * 2 + i, s, x, y, z); break;
    case LAYERED_CUBEMAP:
        surfCubemapLayeredwrite(surfCubemapLayeredread<float>(s, x, y, z) * 2 + i, s, x, y, z);
    }
}

// One block for each texel of the surface, which gets the texture's value at its centre.
__global__ void shrink(cudaSurfaceObject_t to, cudaTextureObject_t from) {
    float value = tex2D<float>(from, (blockIdx.x + 0.5f) / gridDim.x, (blockIdx.y + 0.5f) / gridDim.y);
    surf2Dwrite(value, to, blockIdx.x * sizeof(float), blockIdx.y);
}

__global__ void copy_scene(Scene scene) {
    float value = tex2D<float>(scene.texture, blockIdx.x, blockIdx.y);
    surf2Dwrite(value, scene.surface, blockIdx.x * sizeof(float), blockIdx.y);
}

}
