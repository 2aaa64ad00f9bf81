// The CUDA runtime, driver, cuBLAS and NCCL calls that PyTorch makes, served by the device model.
#include <dlfcn.h>
#include <driver_types.h>
#include <unistd.h>

#include <cstring>
#include <mutex>
#include <random>
#include <string>
#include <unordered_map>
#include <utility>

#include "device.h"

using namespace sim;

const int sim::default_work_queues = 8, sim::default_launch_queue = 1021;

namespace {

thread_local int current_device = 0;
thread_local int last_error = cudaSuccess;
int fail(int error) { return last_error = error; }

int active_device() {
  counters.device_mask |= 1L << current_device;  // hardware would now hold a context there
  return current_device;
}

// Handles 0, 1 and 2 name the default stream.
Stream* stream_of(void* handle) {
  int device = active_device();
  return uintptr_t(handle) <= 2 ? default_stream(device) : static_cast<Stream*>(handle);
}

// A graph is the summed cost of the kernels launched on one stream while it was captured.
struct Graph {
  Ns cost = 0;
};
Stream* captured_stream = nullptr;
Graph* open_graph = nullptr;
bool capture_spoiled = false;
thread_local int capture_mode = cudaStreamCaptureModeGlobal;

bool forbidden_by_capture() {
  if (!open_graph || capture_mode != cudaStreamCaptureModeGlobal) return false;
  capture_spoiled = true;
  return fail(cudaErrorStreamCaptureUnsupported);
}

int enqueue(void* handle, Ns cost, std::function<void()> action = nullptr) {
  auto* stream = stream_of(handle);
  if (stream == captured_stream) open_graph->cost += cost;
  else launch(stream, cost, std::move(action));
  return cudaSuccess;
}

int synchronize(const MarkPtr& point) {
  if (forbidden_by_capture()) return last_error;
  counters.host_syncs++;
  block_until(point);
  return cudaSuccess;
}

struct Event {
  MarkPtr point;
  bool timed;
  int device;
};

// The two kernels whose arguments matter: torch.cuda._sleep and a contiguous fill.
struct Kernel {
  bool sleeps = false;
  size_t fill_width = 0;
};
std::unordered_map<const void*, Kernel>& special_kernels() {
  static auto* kernels = new std::unordered_map<const void*, Kernel>;
  return *kernels;
}

size_t fill_width(const char* mangled) {
  const char* functor = strstr(mangled, "FillFunctorI");
  if (!functor || !strstr(mangled, "vectorized_elementwise_kernel")) return 0;
  char type = functor[strlen("FillFunctorI")];
  return strchr("ld", type) ? 8 : strchr("if", type) ? 4 : strchr("abh", type) ? 1 : 0;
}

int launch_kernel(const void* function, void** args, void* stream) {
  auto found = special_kernels().find(function);
  if (found == special_kernels().end()) return enqueue(stream, kernel_cost());
  if (found->second.sleeps) return enqueue(stream, *static_cast<int64_t*>(args[0]));
  size_t width = found->second.fill_width, count = *static_cast<int*>(args[0]);
  Bytes value(static_cast<char*>(args[1]), width);
  char* to = *static_cast<char**>(args[2]);
  if (count > 65536) return enqueue(stream, kernel_cost());
  return enqueue(stream, kernel_cost(), [=] {
    for (size_t i = 0; i < count; i++) memcpy(to + i * width, value.data(), width);
  });
}

thread_local void* configured_stream = nullptr;

// Page-locked host memory, which is what Tensor.is_pinned() asks about.
struct Pinned {
  std::mutex lock;
  std::map<uintptr_t, size_t> ranges;
};
Pinned& pinned() {
  static auto* p = new Pinned;
  return *p;
}
bool is_pinned(const void* pointer) {
  std::lock_guard held(pinned().lock);
  auto found = pinned().ranges.upper_bound(uintptr_t(pointer));
  if (found == pinned().ranges.begin()) return false;
  --found;
  return uintptr_t(pointer) < found->first + found->second;
}

struct Blas {
  void* stream = nullptr;
};
struct Layout {
  uint64_t rows, columns;
};

Element element_of(int nccl_type) {
  constexpr Element table[] = {Element::i8,  Element::u8,   Element::i32, Element::i32, Element::i64, Element::i64,
                               Element::half, Element::f32, Element::f64, Element::half, Element::u8, Element::u8};
  return table[nccl_type];
}
size_t size_of(size_t count, int nccl_type) { return count * width(element_of(nccl_type)); }
Reduce reduce_of(int nccl_op) { return nccl_op <= 4 ? Reduce(nccl_op) : Reduce::sum; }

thread_local int group_depth = 0;
thread_local std::map<Stream*, std::vector<Exchange>> grouped;

int end_group() {
  if (--group_depth == 0)
    for (auto& [stream, exchanges] : std::exchange(grouped, {})) transfer(stream, std::move(exchanges));
  return 0;
}
int issue(void* stream, Exchange exchange) {
  group_depth++;
  grouped[stream_of(stream)].push_back(std::move(exchange));
  return end_group();
}

struct UniqueId {
  char text[128];
};

}  // namespace

#define SUCCEEDS(name) int name() { return 0; }

extern "C" {

// Devices
int cudaGetDeviceCount(int* count) { return *count = setting("DEVSIM_DEVICES", 8), 0; }
int cudaGetDevice(int* device) { return *device = current_device, 0; }
int cudaSetDevice(int device) {
  if (device < 0 || device >= setting("DEVSIM_DEVICES", 8)) return fail(cudaErrorInvalidDevice);
  return current_device = device, active_device(), 0;
}
int cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  *p = {};
  strcpy(p->name, "Simulated GPU");
  p->uuid.bytes[0] = p->pciBusID = device;
  p->totalGlobalMem = bytes_total();
  p->major = 8;
  p->warpSize = 32;
  p->multiProcessorCount = 108;
  p->maxBlocksPerMultiProcessor = 32;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxThreadsPerMultiProcessor = 2048;
  p->maxGridSize[0] = INT32_MAX;
  p->maxGridSize[1] = p->maxGridSize[2] = p->regsPerBlock = p->regsPerMultiprocessor = 65535;
  p->sharedMemPerBlock = 48 << 10;
  p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = 163 << 10;
  return 0;
}
int cudaDeviceGetAttribute(int* value, int, int) { return *value = 1, 0; }
int cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -3, 0; }
int cudaDriverGetVersion(int* version) { return *version = 13000, 0; }
int cudaRuntimeGetVersion(int* version) { return *version = 13000, 0; }
int cudaGetLastError() { return std::exchange(last_error, 0); }
int cudaPeekAtLastError() { return last_error; }
int cudaDeviceSynchronize() {
  if (forbidden_by_capture()) return last_error;
  return counters.host_syncs++, drain(active_device()), 0;
}
int cudaProfilerStart() { return counters.profiler_starts++, 0; }
int cudaProfilerStop() { return counters.profiler_stops++, 0; }

// Memory
int cudaMalloc(void** block, size_t bytes) {
  return (*block = allocate(active_device(), bytes)) ? 0 : fail(cudaErrorMemoryAllocation);
}
int cudaFree(void* block) { return active_device(), release(block), 0; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = bytes_free(active_device()), *total = bytes_total(), 0; }
int cudaHostRegister(void* block, size_t bytes) {
  std::lock_guard held(pinned().lock);
  return pinned().ranges[uintptr_t(block)] = bytes, 0;
}
int cudaHostUnregister(void* block) {
  std::lock_guard held(pinned().lock);
  return pinned().ranges.erase(uintptr_t(block)), 0;
}
int cudaHostAlloc(void** block, size_t bytes, unsigned) { return cudaHostRegister(*block = malloc(bytes), bytes); }
int cudaFreeHost(void* block) { return cudaHostUnregister(block), free(block), 0; }
int cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->device = device_of(pointer);
  attributes->type = attributes->device >= 0 ? cudaMemoryTypeDevice
                     : is_pinned(pointer)    ? cudaMemoryTypeHost
                                             : cudaMemoryTypeUnregistered;
  return 0;
}
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, void* stream) {
  return copy(stream_of(stream), to, from, bytes), 0;
}
int cudaMemcpy(void* to, const void* from, size_t bytes, int) {
  return copy(stream_of(nullptr), to, from, bytes), synchronize(mark(stream_of(nullptr)));
}
int cudaMemsetAsync(void* to, int value, size_t bytes, void* stream) {
  return enqueue(stream, kernel_cost(), [=] { memset(to, value, bytes <= 1 << 20 ? bytes : 0); });
}
int cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }

// Streams
int cudaStreamCreate(Stream** stream) { return *stream = new_stream(active_device()), 0; }
int cudaStreamCreateWithFlags(Stream** stream, unsigned) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(Stream** stream, unsigned, int) { return cudaStreamCreate(stream); }
int cudaStreamGetPriority(void*, int* priority) { return *priority = 0, 0; }
int cudaStreamSynchronize(void* stream) { return synchronize(mark(stream_of(stream))); }
int cudaStreamQuery(void* handle) {
  auto* stream = stream_of(handle);
  await_launch(stream);
  return reached(mark(stream)) ? 0 : cudaErrorNotReady;
}
int cudaStreamWaitEvent(void* stream, Event* event, unsigned) {
  if (event->point && !event->point->captured) wait_for(stream_of(stream), event->point);
  return 0;
}
SUCCEEDS(cudaStreamDestroy)

// Events
int cudaEventCreateWithFlags(Event** event, unsigned flags) {
  counters.events_live++, counters.events_created++;
  return *event = new Event{nullptr, !(flags & cudaEventDisableTiming), active_device()}, 0;
}
int cudaEventCreate(Event** event) { return cudaEventCreateWithFlags(event, 0); }
int cudaEventDestroy(Event* event) { return counters.events_live--, delete event, 0; }
int cudaEventRecord(Event* event, void* handle) {
  auto* stream = stream_of(handle);
  if (stream->device != event->device) return fail(cudaErrorInvalidResourceHandle);
  counters.event_records++;
  event->point = stream == captured_stream ? std::make_shared<Mark>(Mark{.captured = true}) : mark(stream, event->timed);
  return 0;
}
int cudaEventRecordWithFlags(Event* event, void* stream, unsigned) { return cudaEventRecord(event, stream); }
int cudaEventQuery(Event* event) {
  if (forbidden_by_capture()) return last_error;
  if (!event->point) return 0;
  if (event->point->captured) return fail(cudaErrorCapturedEvent);
  return reached(event->point) ? 0 : cudaErrorNotReady;
}
int cudaEventSynchronize(Event* event) {
  if (!event->point) return 0;
  return event->point->captured ? fail(cudaErrorCapturedEvent) : synchronize(event->point);
}
int cudaEventElapsedTime(float* ms, Event* start, Event* end) {
  for (auto* event : {start, end}) {
    if (!event->timed || !event->point) return fail(cudaErrorInvalidResourceHandle);
    if (int error = cudaEventQuery(event)) return error;
  }
  return *ms = (end->point->at - start->point->at) / 1e6, 0;
}

// Graphs
int cudaThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
int cudaStreamBeginCapture(void* stream, int) {
  return captured_stream = stream_of(stream), open_graph = new Graph, capture_spoiled = false, 0;
}
int cudaStreamEndCapture(void*, Graph** graph) {
  captured_stream = nullptr, *graph = std::exchange(open_graph, nullptr);
  return capture_spoiled ? fail(cudaErrorStreamCaptureInvalidated) : 0;
}
int cudaStreamIsCapturing(void* stream, int* status) { return *status = stream_of(stream) == captured_stream, 0; }
int cudaStreamGetCaptureInfo(void* stream, int* status, uint64_t* id, Graph** graph) {
  if (id) *id = uintptr_t(open_graph);
  if (graph) *graph = open_graph;
  return cudaStreamIsCapturing(stream, status);
}
int cudaGraphGetNodes(Graph*, void*, size_t* count) { return *count = 1, 0; }
int cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t) { return *executable = graph, 0; }
int cudaGraphLaunch(Graph* graph, void* stream) { return enqueue(stream, graph->cost); }
SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy)

// Kernels
void** __cudaRegisterFatBinary(void*) { static void* handle; return &handle; }
void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  if (strstr(name, "spin_kernel")) special_kernels()[function].sleeps = true;
  else if (size_t width = fill_width(name)) special_kernels()[function].fill_width = width;
}
SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaUnregisterFatBinary) SUCCEEDS(__cudaRegisterVar)
int __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, 0; }
int __cudaPushCallConfiguration(dim3, dim3, size_t, void* stream) { return configured_stream = stream, 0; }
int __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void** stream) { return *stream = configured_stream, 0; }
int __cudaLaunchKernel(const void* f, dim3, dim3, void** args, size_t, void* stream) { return launch_kernel(f, args, stream); }
int cudaLaunchKernel(const void* f, dim3, dim3, void** args, size_t, void* stream) { return launch_kernel(f, args, stream); }
int cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* f, void** args) { return launch_kernel(f, args, c->stream); }
int cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 80;
  return 0;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 2, 0; }
SUCCEEDS(cudaFuncSetAttribute)

// Driver
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return *flags = 0, *active = counters.device_mask >> device & 1, 0;
}
int cuCtxGetCurrent(void** context) { return *context = counters.device_mask >> current_device & 1 ? &counters : nullptr, 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return counters.device_mask |= 1L << device, *context = &counters, 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return cudaThreadExchangeStreamCaptureMode(mode); }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  cudaDeviceProp p;
  cudaGetDeviceProperties(&p, device);
  switch (attribute) {  // the driver numbers these as the runtime does
    case cudaDevAttrWarpSize: return *value = p.warpSize, 0;
    case cudaDevAttrMaxRegistersPerBlock: return *value = p.regsPerBlock, 0;
    case cudaDevAttrMultiProcessorCount: return *value = p.multiProcessorCount, 0;
    case cudaDevAttrComputeCapabilityMajor: return *value = p.major, 0;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return *value = p.sharedMemPerBlockOptin, 0;
    default: return *value = 0, 0;
  }
}
int cuLaunchKernel(void*, int, int, int, int, int, int, int, void* stream) { return enqueue(stream, kernel_cost()); }
int cuStreamQuery(void* stream) { return cudaStreamQuery(stream); }
SUCCEEDS(cuCtxSetCurrent)
static int unsupported() { return cudaErrorNotSupported; }
int cudaGetDriverEntryPointByVersion(const char* name, void** entry, unsigned, uint64_t, int* status) {
  *entry = dlsym(RTLD_DEFAULT, name) ?: reinterpret_cast<void*>(unsupported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return 0;
}

// Triton and Inductor compile for real; each launch then takes a kernel's fixed time.
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
};
int cuLaunchKernelEx(const LaunchConfig* config) { return enqueue(config->stream, kernel_cost()); }
int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuCtxGetDevice(int* device) { return cudaGetDevice(device); }
int cuCtxGetLimit(size_t* value) { return *value = 0, 0; }
int cuGetErrorString(int, const char** text) { return *text = "simulated driver error", 0; }
int cuFuncGetAttribute(int* value, int attribute) { return *value = attribute == 0 ? 1024 : 0, 0; }  // 0: most threads
int cuPointerGetAttribute(void** value, int, void* pointer) { return *value = pointer, 0; }
int cuModuleLoadData(void** module) { return *module = &counters, 0; }
int cuModuleLoad(void** module) { return cuModuleLoadData(module); }
int cuModuleGetFunction(void** function) { return *function = &counters, 0; }
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuCtxSetLimit)

// NVML. The device that DEVSIM_HOT names is throttled by heat. A device's number is the first byte of its UUID.
static bool hot(void* handle) { return (intptr_t)handle - 1 == (intptr_t)setting("DEVSIM_HOT", -1); }
int cuDeviceGetUuid(char* uuid, int device) { return memset(uuid, 0, 16), *uuid = device, 0; }
SUCCEEDS(nvmlInit_v2) SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2) SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType)
SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2) SUCCEEDS(nvmlSystemGetCudaDriverVersion_v2) SUCCEEDS(nvmlDeviceGetGpuFabricInfoV)
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) { return *count = 0, 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, intptr_t* handle) { return *handle = 1 + std::stoi(std::string(uuid + 4, 2), nullptr, 16), 0; }
int nvmlDeviceGetClockInfo(void* handle, int, unsigned* mhz) { return *mhz = hot(handle) ? 1100 : 1980, 0; }
// Only the calls that CUDA 14 keeps are here. The temperature's structure has a version, a sensor and the reading.
int nvmlDeviceGetTemperatureV(void* handle, int* fields) { return fields[2] = hot(handle) ? 91 : 60, fields[0] == 0x100000C ? 0 : 25; }
int nvmlDeviceGetPowerUsage(void*, unsigned* milliwatts) { return *milliwatts = 650000, 0; }
int nvmlDeviceGetCurrentClocksEventReasons(void* handle, unsigned long long* bits) { return *bits = hot(handle) ? 0x220 : 0x1, 0; }

// NVTX, which loads this library as it would a profiler. The numbers are nvtxTypes.h's.
struct NvtxAttributes {
  uint16_t version, size;
  uint32_t category, color_type, color, payload_type, reserved;
  int64_t payload;
  int32_t message_type;
  const char* message;  // the handle of a registered string is its text here, and so is a domain's
};
static char* create_domain(const char* name) { return strdup(name); }
static char* register_string(const char*, const char* text) { return strdup(text); }
static void end_domain_range(const char*, uint64_t id) { end_range(id); }
static uint64_t start_domain_range(const char* domain, const NvtxAttributes* event) {
  std::string payload = event->payload_type ? "=" + std::to_string(event->payload) : "";
  return start_range((event->message + ("@" + std::string(domain)) + payload).c_str());
}

int InitializeInjectionNvtx2(const void* (*export_table)(uint32_t)) {
  constexpr int kCallbacks = 1, kCoreModule = 1, kRangeStartA = 5, kRangeEnd = 7;
  struct Callbacks {
    size_t size;
    int (*slots_of)(int module, void**** slots, unsigned* count);
  };
  void*** slots;
  unsigned count;
  if (!static_cast<const Callbacks*>(export_table(kCallbacks))->slots_of(kCoreModule, &slots, &count)) return 0;
  *slots[kRangeStartA] = reinterpret_cast<void*>(start_range);
  *slots[kRangeEnd] = reinterpret_cast<void*>(end_range);
  constexpr int kDomainModule = 5, kDomainRangeStart = 2, kDomainRangeEnd = 3, kRegisterString = 10, kCreateDomain = 12;
  if (!static_cast<const Callbacks*>(export_table(kCallbacks))->slots_of(kDomainModule, &slots, &count)) return 0;
  *slots[kDomainRangeStart] = reinterpret_cast<void*>(start_domain_range);
  *slots[kDomainRangeEnd] = reinterpret_cast<void*>(end_domain_range);
  *slots[kRegisterString] = reinterpret_cast<void*>(register_string);
  *slots[kCreateDomain] = reinterpret_cast<void*>(create_domain);
  return 1;
}

// cuBLAS
int cublasCreate_v2(Blas** blas) { return *blas = new Blas, 0; }
int cublasSetStream_v2(Blas* blas, void* stream) { return blas->stream = stream, 0; }
int cublasGetMathMode(Blas*, int* mode) { return *mode = 0, 0; }
int cublasGetPointerMode_v2(Blas*, int* mode) { return *mode = 0, 0; }
#define GEMM(name) \
  int name(Blas* blas, int, int, int m, int n, int k) { return enqueue(blas->stream, matmul_cost(m, n, k)); }
GEMM(cublasSgemm_v2) GEMM(cublasDgemm_v2) GEMM(cublasGemmEx) GEMM(cublasSgemmEx)
int cublasSgemmStridedBatched(Blas* blas, int, int, int m, int n, int k, void*, void*, int, long, void*, int, long,
                              void*, void*, int, long, int batch) {
  return enqueue(blas->stream, matmul_cost(m, n, k, batch));
}
int cublasGemmStridedBatchedEx(Blas* blas, int, int, int m, int n, int k, void*, void*, int, int, long, void*, int,
                               int, long, void*, void*, int, int, long, int batch) {
  return enqueue(blas->stream, matmul_cost(m, n, k, batch));
}
int cublasSgemv_v2(Blas* blas, int, int m, int n) { return enqueue(blas->stream, matmul_cost(m, n, 1)); }
int cublasSdot_v2(Blas* blas) { return enqueue(blas->stream, kernel_cost()); }
int cublasDotEx(Blas* blas) { return enqueue(blas->stream, kernel_cost()); }
int cublasLtMatrixLayoutCreate(Layout** layout, int, uint64_t rows, uint64_t columns) { return *layout = new Layout{rows, columns}, 0; }
int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, 0; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) { return *found = 1, 0; }
int cublasLtMatmul(void*, void*, void*, void*, Layout* a, void*, Layout*, void*, void*, Layout*, void*, Layout* d, void*,
                   void*, size_t, void* stream) {
  return enqueue(stream, matmul_cost(d->rows, d->columns, double(a->rows) * a->columns / d->rows));
}
SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSetMathMode) SUCCEEDS(cublasSetPointerMode_v2) SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetSmCountTarget) SUCCEEDS(cublasLtMatrixLayoutSetAttribute) SUCCEEDS(cublasLtMatmulDescCreate)
SUCCEEDS(cublasLtMatmulDescDestroy) SUCCEEDS(cublasLtMatmulDescSetAttribute) SUCCEEDS(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulPreferenceDestroy) SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)

// NCCL
int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  return snprintf(id->text, sizeof id->text, "%x-%x", getpid(), std::random_device()()), 0;
}
int ncclCommInitRank(Group** group, int size, UniqueId id, int rank) { return *group = new Group{id.text, rank, size}, 0; }
int ncclCommInitRankConfig(Group** group, int size, UniqueId id, int rank) { return ncclCommInitRank(group, size, id, rank); }
int ncclCommSplit(Group* parent, int color, int key, Group** group) { return *group = split(parent, color, key), 0; }
int ncclCommCount(Group* group, int* size) { return *size = group->size, 0; }
int ncclCommUserRank(Group* group, int* rank) { return *rank = group->rank, 0; }
int ncclCommGetAsyncError(Group*, int* error) { return *error = 0, 0; }
int ncclGroupStart() { return group_depth++, 0; }
int ncclGroupEnd() { return end_group(); }
int ncclSend(const void* from, size_t count, int type, int peer, Group* group, void* stream) {
  return issue(stream, send(group, from, size_of(count, type), peer));
}
int ncclRecv(void* to, size_t count, int type, int peer, Group* group, void* stream) {
  return issue(stream, receive(group, to, size_of(count, type), peer));
}
int ncclBroadcast(const void* from, void* to, size_t count, int type, int root, Group* group, void* stream) {
  return issue(stream, broadcast(group, from, to, size_of(count, type), root));
}
int ncclBcast(void* data, size_t count, int type, int root, Group* group, void* stream) {
  return ncclBroadcast(data, data, count, type, root, group, stream);
}
int ncclAllGather(const void* from, void* to, size_t count, int type, Group* group, void* stream) {
  return issue(stream, all_gather(group, from, to, size_of(count, type)));
}
int ncclGather(const void* from, void* to, size_t count, int type, int root, Group* group, void* stream) {
  auto exchange = all_gather(group, from, to, size_of(count, type));
  if (group->rank != root) exchange.deliver = nullptr;
  return issue(stream, std::move(exchange));
}
int ncclAlltoAll(const void* from, void* to, size_t count, int type, Group* group, void* stream) {
  return issue(stream, all_to_all(group, from, to, size_of(count, type)));
}
int ncclAllReduce(const void* from, void* to, size_t count, int type, int op, Group* group, void* stream) {
  return issue(stream, all_reduce(group, from, to, count, element_of(type), reduce_of(op)));
}
int ncclReduce(const void* from, void* to, size_t count, int type, int op, int root, Group* group, void* stream) {
  auto exchange = all_reduce(group, from, to, count, element_of(type), reduce_of(op));
  if (group->rank != root) exchange.deliver = nullptr;
  return issue(stream, std::move(exchange));
}
int ncclReduceScatter(const void* from, void* to, size_t count, int type, int op, Group* group, void* stream) {
  return issue(stream, reduce_scatter(group, from, to, count, element_of(type), reduce_of(op)));
}
int ncclRedOpCreatePreMulSum(int* op) { return *op = 0, 0; }
SUCCEEDS(ncclRedOpDestroy) SUCCEEDS(ncclCommAbort) SUCCEEDS(ncclCommDestroy) SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommRegister) SUCCEEDS(ncclCommDeregister)

}  // extern "C"
