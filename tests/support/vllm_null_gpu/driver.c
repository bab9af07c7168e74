/* What vLLM needs on top of the null driver: the virtual memory behind its sleep, mapped host memory, and CUDA graphs. */
#include <cuda.h>
#include <cuda_runtime_api.h>

#define SUCCEEDS(...) { __VA_ARGS__; return 0; }

extern size_t null_gpu_used, null_gpu_capacity;

/* Addresses on the card that take none of its memory. */
static void *reserve(size_t bytes) {
  void *address;
  size_t used = null_gpu_used;
  null_gpu_used = 0;
  cudaMalloc(&address, bytes);
  null_gpu_used = used;
  return address;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags which) SUCCEEDS(*bytes = 2 << 20)
CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) SUCCEEDS(*address = (CUdeviceptr)reserve(bytes))

/* The handle of a block is its size. */
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *kind,
                     unsigned long long flags) {
  if (null_gpu_used + bytes > null_gpu_capacity) return CUDA_ERROR_OUT_OF_MEMORY;
  null_gpu_used += *handle = bytes;
  return CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) SUCCEEDS(null_gpu_used -= handle)

cudaError_t cudaHostGetDevicePointer(void **address, void *host, unsigned flags) SUCCEEDS(*address = reserve(1))

static int is_capturing;
static void *const HANDLE = &is_capturing;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) SUCCEEDS(is_capturing = 1)
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) SUCCEEDS(is_capturing = 0; *graph = HANDLE)
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
  SUCCEEDS(*status = is_capturing)

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  *status = is_capturing;
  if (id) *id = 1;
  if (graph) *graph = HANDLE;
  if (count) *count = 0;
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) SUCCEEDS(*count = 1)
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags)
  SUCCEEDS(*ready = HANDLE)
