/* User objects, which graphs and their executables keep alive. */
#include "standin.h"

struct CUuserObject_st {
    void *data;
    CUhostFn destroy;
    unsigned references;
};

CUresult cuUserObjectCreate(CUuserObject *created, void *data, CUhostFn destroy, unsigned references,
                            unsigned flags) {
    ENTER();
    REQUIRE(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC && references);
    *created = malloc(sizeof **created);
    **created = (struct CUuserObject_st){data, destroy, references};
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject retained, unsigned count, unsigned flags) {
    ENTER();
    TRY(check(graph, GRAPH));
    if (count != 1 || flags != CU_GRAPH_USER_OBJECT_MOVE) return UNMODELLED("this way to retain");
    APPEND(graph->user_objects.all, graph->user_objects.count, retained);
    return CUDA_SUCCESS;
}

UserObjects retain_user_objects(UserObjects objects) {
    for (size_t i = 0; i < objects.count; i++) objects.all[i]->references++;
    return objects;
}

void release_user_objects(UserObjects objects) {
    for (size_t i = 0; i < objects.count; i++) {
        if (--objects.all[i]->references) continue;
        in_host_function = true;
        unlock();
        objects.all[i]->destroy(objects.all[i]->data);
        lock();
        in_host_function = false;
    }
}
