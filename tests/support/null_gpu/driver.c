/* One H100 that computes nothing, in place of CUDA's runtime and driver, cuBLAS and NCCL.
 *
 * Only the calls whose answers torch reads are written here. The build adds all others, as functions that succeed and
 * leave their outputs unset. So a strange crash under this driver usually means that one more call belongs here.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define SUCCEEDS(...) { __VA_ARGS__; return 0; }

/* Tests read and set these. */
size_t null_gpu_capacity = (size_t)85e9, null_gpu_used, null_gpu_pageable_bytes, null_gpu_compiled_launches;

__attribute__((constructor)) static void read_capacity(void) {
  const char *gigabytes = getenv("NULL_GPU_GB");
  if (gigabytes) null_gpu_capacity = atof(gigabytes) * 1e9;
}

static void *new_handle(void) {
  static uintptr_t latest = 0x1000;
  return (void *)__atomic_add_fetch(&latest, 16, __ATOMIC_RELAXED);
}

/* Memory. The card's is a range of addresses without pages, so host code that touches it crashes, as on a real card.
 * Pinned memory has a range of its own, by which a copy can tell it from pageable memory. */

typedef struct { char *start; size_t taken; } Range;
typedef struct { char *start; size_t bytes; } Block;

static const size_t RANGE_BYTES = (size_t)1 << 44;
static Range card, pinned;
static Block blocks[1 << 18];
static size_t block_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int holds(const Range *range, const void *address) {
  return range->start && (size_t)((const char *)address - range->start) < RANGE_BYTES;
}

static char *take(Range *range, size_t bytes) {
  pthread_mutex_lock(&lock);
  if (!range->start) range->start = mmap(0, RANGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  char *start = range->start + range->taken;
  range->taken += (bytes | 0x1fffff) + 1;
  blocks[block_count++] = (Block){start, bytes};
  pthread_mutex_unlock(&lock);
  return start;
}

static size_t give_back(const void *start) {
  size_t bytes = 0;
  pthread_mutex_lock(&lock);
  for (size_t at = 0; at < block_count; at++)
    if (blocks[at].start == start) {
      bytes = blocks[at].bytes;
      blocks[at] = blocks[--block_count];
    }
  pthread_mutex_unlock(&lock);
  return bytes;
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
  if (null_gpu_used + bytes > null_gpu_capacity) return cudaErrorMemoryAllocation;
  __atomic_add_fetch(&null_gpu_used, bytes, __ATOMIC_RELAXED);
  *address = take(&card, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void *address) SUCCEEDS(__atomic_sub_fetch(&null_gpu_used, give_back(address), __ATOMIC_RELAXED))
cudaError_t cudaMemGetInfo(size_t *left, size_t *all) SUCCEEDS(*all = null_gpu_capacity; *left = *all - null_gpu_used)

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags)
  SUCCEEDS(*address = take(&pinned, bytes); mprotect(*address, bytes, PROT_READ | PROT_WRITE))
cudaError_t cudaFreeHost(void *address) SUCCEEDS(madvise(address, give_back(address), MADV_DONTNEED))

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
  memset(found, 0, sizeof *found);
  if (holds(&card, address)) found->type = cudaMemoryTypeDevice;
  if (holds(&pinned, address)) found->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void *found, CUpointer_attribute which, CUdeviceptr address) {
  *(CUdeviceptr *)found = address;
  return holds(&card, (void *)address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* All that is read from the card is zero. */
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  int is_upload = holds(&card, to), is_download = holds(&card, from);
  if (is_upload != is_download && !holds(&pinned, is_upload ? from : to)) null_gpu_pageable_bytes += bytes;
  if (!is_upload) is_download ? memset(to, 0, bytes) : memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy(to, from, bytes, kind);
}

/* Another process's block gets addresses here, and is counted there. */
cudaError_t cudaIpcOpenMemHandle(void **address, cudaIpcMemHandle_t handle, unsigned flags)
  SUCCEEDS(*address = take(&card, null_gpu_capacity))
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *address)
  SUCCEEDS(memset(handle, 0, sizeof *handle); memcpy(handle, &address, sizeof address))
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) SUCCEEDS(*event = new_handle())

/* The card's data sheet. */

static const struct cudaDeviceProp H100 = {
  .name = "NVIDIA H100 (null)",
  .major = 9,
  .multiProcessorCount = 132,
  .warpSize = 32,
  .maxThreadsPerBlock = 1024,
  .maxThreadsPerMultiProcessor = 2048,
  .maxBlocksPerMultiProcessor = 32,
  .maxThreadsDim = {1024, 1024, 64},
  .maxGridSize = {2147483647, 65535, 65535},
  .regsPerBlock = 65536,
  .regsPerMultiprocessor = 65536,
  .sharedMemPerBlock = 49152,
  .sharedMemPerBlockOptin = 232448,
  .sharedMemPerMultiprocessor = 233472,
  .l2CacheSize = 50 << 20,
  .memoryBusWidth = 5120,
};

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return H100.major;
    case cudaDevAttrMultiProcessorCount: return H100.multiProcessorCount;
    case cudaDevAttrWarpSize: return H100.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return H100.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return H100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlockDimX ... cudaDevAttrMaxBlockDimZ: return H100.maxThreadsDim[which - cudaDevAttrMaxBlockDimX];
    case cudaDevAttrMaxGridDimX ... cudaDevAttrMaxGridDimZ: return H100.maxGridSize[which - cudaDevAttrMaxGridDimX];
    case cudaDevAttrMaxRegistersPerBlock: return H100.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return H100.regsPerMultiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return H100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return H100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return H100.sharedMemPerMultiprocessor;
    case cudaDevAttrGlobalMemoryBusWidth: return H100.memoryBusWidth;
    case cudaDevAttrClockRate: case cudaDevAttrMemoryClockRate: return 1980000;
    default: return 0;
  }
}

static int visible_cards(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return !visible || (*visible && *visible != '-');
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *found, int device)
  SUCCEEDS(*found = H100; found->totalGlobalMem = null_gpu_capacity)
cudaError_t cudaDeviceGetAttribute(int *found, enum cudaDeviceAttr which, int device) SUCCEEDS(*found = attribute(which))
CUresult cuDeviceGetAttribute(int *found, CUdevice_attribute which, CUdevice device) SUCCEEDS(*found = attribute(which))
cudaError_t cudaGetDeviceCount(int *count) SUCCEEDS(*count = visible_cards())
CUresult cuDeviceGetCount(int *count) SUCCEEDS(*count = visible_cards())
cudaError_t cudaGetDevice(int *device) SUCCEEDS(*device = 0)
CUresult cuDeviceGet(CUdevice *device, int ordinal) SUCCEEDS(*device = ordinal)
CUresult cuCtxGetDevice(CUdevice *device) SUCCEEDS(*device = 0)
CUresult cuCtxGetCurrent(CUcontext *context) SUCCEEDS(*context = (CUcontext)&H100)
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) SUCCEEDS(*flags = 0; *is_active = 1)
cudaError_t cudaDriverGetVersion(int *version) SUCCEEDS(*version = CUDA_VERSION)
cudaError_t cudaRuntimeGetVersion(int *version) SUCCEEDS(*version = CUDA_VERSION)
CUresult cuDriverGetVersion(int *version) SUCCEEDS(*version = CUDA_VERSION)

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

/* Streams, events and kernels. */

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) SUCCEEDS(*lowest = 0; *highest = -5)
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) SUCCEEDS(*stream = new_handle())
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) SUCCEEDS(*status = 0)
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) SUCCEEDS(*event = new_handle())
/* Every kernel seems slow, so that autotuning repeats each only once. */
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) SUCCEEDS(*milliseconds = 1000)

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *kernel) {
  *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
  return cudaSuccess;
}

CUresult cuFuncGetAttribute(int *found, CUfunction_attribute which, CUfunction kernel) {
  *found = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) SUCCEEDS(*count = 2)
CUresult cuModuleLoad(CUmodule *module, const char *file) SUCCEEDS(*module = new_handle())
CUresult cuModuleLoadData(CUmodule *module, const void *image) SUCCEEDS(*module = new_handle())
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) SUCCEEDS(*kernel = new_handle())

/* Triton's kernels come through these two, and torch's own do not. */
CUresult cuLaunchKernel(CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void **arguments, void **extra)
  SUCCEEDS(null_gpu_compiled_launches++)
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **arguments, void **extra)
  SUCCEEDS(null_gpu_compiled_launches++)

/* cuBLAS and NCCL. */

int cublasCreate_v2(void **handle) SUCCEEDS(*handle = new_handle())
int cublasLtCreate(void **handle) SUCCEEDS(*handle = new_handle())
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *count) SUCCEEDS(*count = 1)

typedef struct { char bytes[128]; } NcclId;
int ncclGetUniqueId(NcclId *id) SUCCEEDS(memset(id, 0, sizeof *id))
int ncclCommInitRankConfig(void **communicator, int size, NcclId id, int rank, void *config)
  SUCCEEDS(*communicator = new_handle())
int ncclCommGetAsyncError(void *communicator, int *error) SUCCEEDS(*error = 0)
