// A stand-in for the CUDA driver that hands each load and launch to libcuda.py.
// It is built against the real cuda.h, so it sees arguments as the driver would.

#include <cuda.h>
#include <stdint.h>
#include <string.h>

uintptr_t (*on_load)(const void *image);
CUresult (*on_function)(CUmodule, const char *name);
CUresult (*on_shared_limit)(CUfunction, int bytes);
CUresult (*on_launch)(CUfunction, const unsigned dimensions[7], CUstream, void **parameters);
uintptr_t (*on_graph)(void);
uintptr_t (*on_node)(CUgraph, const CUgraphNode *follows, size_t count);
CUresult (*on_early_edge)(CUgraphNode first, CUgraphNode second);
CUresult (*on_kernel)(CUgraphNode, CUfunction, const unsigned dimensions[7], void **parameters);
CUresult (*on_instantiate)(CUgraph);
CUresult (*on_graph_launch)(CUgraphExec, CUstream);
CUresult (*on_destroy)(CUgraphExec);

static _Thread_local CUcontext contexts[8];
static _Thread_local int depth;
static _Thread_local CUstreamCaptureMode capture_mode;

// Another thread may be capturing, so what a capture forbids must be done in the relaxed mode.
#define UNSAFE_IN_A_CAPTURE                                \
  if (!contexts[depth]) return CUDA_ERROR_INVALID_CONTEXT; \
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = "refused by the stub";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)(uintptr_t)(0xC0DA00000000 + device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = contexts[depth];
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  contexts[depth] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts[++depth] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  *context = contexts[depth--];
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  CUstreamCaptureMode old = capture_mode;
  capture_mode = *mode;
  *mode = old;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  UNSAFE_IN_A_CAPTURE;
  *module = (CUmodule)on_load(image);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return on_function(module, name);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return on_shared_limit(function, value);
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream,
                        void **parameters, void **extra) {
  if (!contexts[depth]) return CUDA_ERROR_INVALID_CONTEXT;
  if (extra) return CUDA_ERROR_INVALID_VALUE;
  return on_launch(function, (unsigned[]){gx, gy, gz, bx, by, bz, shared}, stream, parameters);
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
  *graph = (CUgraph)on_graph();
  return CUDA_SUCCESS;
}

CUresult cuGraphAddEmptyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *follows,
                             size_t count) {
  *node = (CUgraphNode)on_node(graph, follows, count);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec graph, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *p) {
  UNSAFE_IN_A_CAPTURE;
  if (p->extra || p->kern || p->ctx) return CUDA_ERROR_INVALID_VALUE;
  unsigned dimensions[] = {p->gridDimX,  p->gridDimY,  p->gridDimZ,      p->blockDimX,
                           p->blockDimY, p->blockDimZ, p->sharedMemBytes};
  return on_kernel(node, p->func, dimensions, p->kernelParams);
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *follows,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS *p) {
  cuGraphAddEmptyNode(node, graph, follows, count);
  return cuGraphExecKernelNodeSetParams(0, *node, p);
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *edge, size_t count) {
  int is_programmatic = edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC &&
                        edge->from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
  return count == 1 && is_programmatic ? on_early_edge(*from, *to) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags) {
  UNSAFE_IN_A_CAPTURE;
  *executable = (CUgraphExec)graph;
  return on_instantiate(graph);
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  if (!depth) return CUDA_ERROR_INVALID_CONTEXT;  // the thread's own may be another GPU's
  return on_graph_launch(graph, stream);
}

CUresult cuGraphDestroy(CUgraph graph) { return CUDA_SUCCESS; }

CUresult cuGraphExecDestroy(CUgraphExec graph) {
  UNSAFE_IN_A_CAPTURE;
  return on_destroy(graph);
}

// The bindings ask for each function by its plain name, which cuda.h maps to its latest version.
#define OFFER(name) \
  if (!strcmp(symbol, #name)) *function = (void *)name

CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  *function = 0;
  OFFER(cuInit); OFFER(cuDriverGetVersion); OFFER(cuGetErrorString); OFFER(cuDeviceGet);
  OFFER(cuDevicePrimaryCtxRetain); OFFER(cuCtxGetCurrent); OFFER(cuCtxSetCurrent);
  OFFER(cuCtxPushCurrent); OFFER(cuCtxPopCurrent); OFFER(cuThreadExchangeStreamCaptureMode);
  OFFER(cuModuleLoadData); OFFER(cuModuleGetFunction); OFFER(cuFuncSetAttribute);
  OFFER(cuLaunchKernel); OFFER(cuGraphCreate); OFFER(cuGraphAddEmptyNode);
  OFFER(cuGraphAddKernelNode); OFFER(cuGraphExecKernelNodeSetParams);
  OFFER(cuGraphInstantiateWithFlags); OFFER(cuGraphLaunch); OFFER(cuGraphDestroy);
  OFFER(cuGraphExecDestroy);
  if (!strcmp(symbol, "cuGraphAddDependencies")) *function = (void *)cuGraphAddDependencies_v2;
  return CUDA_SUCCESS;
}
