// The AscendCL, operator and HCCL calls that torch-npu makes, served by the device model.
// `run` generates do-nothing definitions for every other symbol that the wheel asks for.
#include <unistd.h>

#include <cstring>
#include <mutex>
#include <random>
#include <utility>

#include "device.h"

using namespace sim;

const int sim::default_work_queues = 0, sim::default_launch_queue = 0;

namespace {

constexpr int kInvalidParameter = 100000, kNoContext = 107002, kOutOfMemory = 207001;
constexpr unsigned kTimedEvent = 0x8;

thread_local int current_device = -1;

Stream* stream_of(void* handle) { return handle ? static_cast<Stream*>(handle) : default_stream(current_device); }

int synchronize(const MarkPtr& point) { return counters.host_syncs++, block_until(point), 0; }

struct Event {
  MarkPtr point;
  bool timed;
};

struct Tensor {
  std::vector<int64_t> shape;
  int type;
  int64_t offset;
  char* storage;
  double count() const {
    double product = 1;
    for (auto extent : shape) product *= extent;
    return product;
  }
};

// What an operator's first phase hands to its second.
struct Plan {
  Ns cost;
  std::function<void()> action;
};

template <class T>
Plan* plan_fill_as(Tensor* tensor, double value) {
  size_t count = tensor->count() <= 65536 ? tensor->count() : 0;
  T* to = reinterpret_cast<T*>(tensor->storage) + tensor->offset;
  return new Plan{kernel_cost(), [=] { std::fill_n(to, count, T(value)); }};
}

// Type codes are aclDataType's.
Plan* plan_fill(Tensor* tensor, double value) {
  switch (tensor->type) {
    case 0: return plan_fill_as<float>(tensor, value);
    case 3: return plan_fill_as<int32_t>(tensor, value);
    case 9: return plan_fill_as<int64_t>(tensor, value);
    case 2: case 4: case 12: return plan_fill_as<int8_t>(tensor, value);
    default: return nullptr;
  }
}

Plan* plan_copy(Tensor* target, Tensor* source) {
  size_t width = source->type == 9 ? 8 : source->type == 0 || source->type == 3 ? 4 : source->type == 4 ? 1 : 0;
  size_t bytes = target->type == source->type && source->count() <= 65536 ? source->count() * width : 0;
  char *to = target->storage + target->offset * width, *from = source->storage + source->offset * width;
  return new Plan{kernel_cost(), [=] { memmove(to, from, bytes); }};
}

Plan* plan_matmul(Tensor* left, Tensor* out) { return new Plan{matmul_cost(out->count(), left->shape.back(), 1)}; }

Element element_of(int hccl_type) {
  constexpr Element table[] = {Element::i8,  Element::half, Element::i32,  Element::half, Element::f32, Element::i64,
                               Element::i64, Element::u8,   Element::half, Element::i32,  Element::f64, Element::half};
  return table[hccl_type];
}
size_t size_of(size_t count, int hccl_type) { return count * width(element_of(hccl_type)); }

// Between HcclGroupStart and HcclGroupEnd, a stream's exchanges gather into one transfer.
thread_local int group_depth = 0;
thread_local std::map<Stream*, std::vector<Exchange>> grouped;

int issue(void* stream, Exchange exchange) {
  if (group_depth) return grouped[stream_of(stream)].push_back(std::move(exchange)), 0;
  return transfer(stream_of(stream), {std::move(exchange)}), 0;
}

struct SendOrReceive {
  int receives;
  void* data;
  uint64_t count;
  int type;
  uint32_t peer;
};

}  // namespace

extern "C" {

// Devices
const char* aclrtGetSocName() { return "Ascend910B3"; }
const char* aclGetRecentErrMsg() { return ""; }
int aclrtGetDeviceCount(uint32_t* count) { return *count = setting("DEVSIM_DEVICES", 8), 0; }
int aclrtGetDevice(int* device) { return current_device < 0 ? kNoContext : (*device = current_device, 0); }
int aclrtSetDevice(int device) {
  if (device < 0 || device >= setting("DEVSIM_DEVICES", 8)) return kInvalidParameter;
  return counters.device_mask |= 1L << device, current_device = device, 0;
}
int aclrtGetCurrentContext(intptr_t* context) { return current_device < 0 ? kNoContext : (*context = current_device + 1, 0); }
int aclrtSetCurrentContext(intptr_t context) { return current_device = context - 1, 0; }
int aclrtGetPrimaryCtxState(int device, uint32_t*, int* active) { return *active = counters.device_mask >> device & 1, 0; }
int aclGetDeviceCapability(uint32_t, int, int64_t* value) { return *value = 20, 0; }
int aclrtGetDeviceInfo(uint32_t, int, int64_t* value) { return *value = 20, 0; }
int aclrtGetDeviceResLimit(int, int, uint32_t* value) { return *value = 20, 0; }
int aclsysGetCANNVersion(int, char* version) { return strcpy(version, getenv("DEVSIM_CANN") ?: "9.1.0"), 0; }
int aclsysGetVersionStr(char*, char* version) { return aclsysGetCANNVersion(0, version); }
int aclrtGetSysParamOpt(int, int64_t* value) { return *value = 0, 0; }
size_t aclGetCompileoptSize(int) { return sizeof "disable"; }
int aclGetCompileopt(int, char* value, size_t) { return strcpy(value, "disable"), 0; }
int aclrtSynchronizeDevice() { return counters.host_syncs++, drain(current_device), 0; }
int aclrtSynchronizeDeviceWithTimeout(int) { return aclrtSynchronizeDevice(); }

// Memory
int aclrtMalloc(void** block, size_t bytes, int) { return (*block = allocate(current_device, bytes)) ? 0 : kOutOfMemory; }
int aclrtMallocAlign32(void** block, size_t bytes, int policy) { return aclrtMalloc(block, bytes, policy); }
int aclrtFree(void* block) { return release(block), 0; }
int aclrtGetMemInfo(int, size_t* free, size_t* total) { return *free = bytes_free(current_device), *total = bytes_total(), 0; }
int aclrtMallocHost(void** block, size_t bytes) { return *block = malloc(bytes), 0; }
int aclrtMallocHostWithCfg(void** block, size_t bytes) { return aclrtMallocHost(block, bytes); }
int aclrtFreeHost(void* block) { return free(block), 0; }
int aclrtPointerGetAttributes(const void* pointer, int* location) {
  return location[0] = std::max(device_of(pointer), 0), location[1] = device_of(pointer) < 0 ? 2 : 1, 0;
}
int aclrtMemcpyAsync(void* to, size_t, const void* from, size_t bytes, int, void* stream) {
  return copy(stream_of(stream), to, from, bytes), 0;
}
int aclrtMemcpyAsyncWithCondition(void* to, size_t room, const void* from, size_t bytes, int kind, void* stream) {
  return aclrtMemcpyAsync(to, room, from, bytes, kind, stream);
}
int aclrtMemcpy(void* to, size_t, const void* from, size_t bytes, int) {
  return copy(stream_of(nullptr), to, from, bytes), block_until(mark(stream_of(nullptr))), 0;
}

// Streams
int aclrtCreateStream(Stream** stream) { return *stream = new_stream(current_device), 0; }
int aclrtCreateStreamWithConfig(Stream** stream) { return aclrtCreateStream(stream); }
int aclrtSynchronizeStream(void* stream) { return synchronize(mark(stream_of(stream))); }
int aclrtSynchronizeStreamWithTimeout(void* stream) { return aclrtSynchronizeStream(stream); }
int aclrtStreamQuery(void* stream, int* busy) { return *busy = !reached(mark(stream_of(stream))), 0; }
int aclrtStreamGetId(void* stream, int* id) { return *id = uintptr_t(stream) >> 4 & 0xffff, 0; }
int aclrtStreamWaitEvent(void* stream, Event* event) {
  if (event->point) wait_for(stream_of(stream), event->point);
  return 0;
}
int aclmdlRICaptureGetInfo(void*, int* capturing) { return *capturing = 0, 0; }

// Events
int aclrtCreateEventWithFlag(Event** event, unsigned flags) {
  counters.events_live++, counters.events_created++;
  return *event = new Event{nullptr, bool(flags & kTimedEvent)}, 0;
}
int aclrtCreateEventExWithFlag(Event** event, unsigned flags) { return aclrtCreateEventWithFlag(event, flags); }
// Each device has a thread of its own in torch-npu, and one may destroy an event that another has yet to wait for.
int aclrtDestroyEvent(Event* event) {
  static auto* lock = new std::mutex;
  static auto* destroyed = new std::deque<std::unique_ptr<Event>>;
  std::lock_guard held(*lock);
  destroyed->emplace_back(event);
  if (destroyed->size() > 4096) destroyed->pop_front();
  return counters.events_live--, 0;
}
int aclrtRecordEvent(Event* event, void* stream) {
  keep_thread_busy(0.25);
  return counters.event_records++, event->point = mark(stream_of(stream)), 0;
}
int aclrtQueryEventStatus(Event* event, int* complete) { return *complete = !event->point || reached(event->point), 0; }
int aclrtQueryEventWaitStatus(Event* event, int* waiting) { return *waiting = event->point && !reached(event->point), 0; }
// torch-npu waits on both events of every interval; only a wait that blocks counts as a sync.
int aclrtSynchronizeEvent(Event* event) { return !event->point || reached(event->point) ? 0 : synchronize(event->point); }
int aclrtEventGetTimestamp(Event* event, uint64_t* microseconds) { return *microseconds = event->point->at / 1000, 0; }
int aclrtEventElapsedTime(float* ms, Event* start, Event* end) {
  for (auto* event : {start, end})
    if (!event->timed || !event->point || !reached(event->point)) return kInvalidParameter;
  return *ms = (end->point->at - start->point->at) / 1e6, 0;
}

// MSTX
uint64_t mstxRangeStartA(const char* name, void*) { return start_range(name); }
void mstxRangeEnd(uint64_t id) { end_range(id); }

// Operators
Tensor* aclCreateTensor(const int64_t* shape, uint64_t rank, int type, const int64_t*, int64_t offset, int,
                        const int64_t*, uint64_t, char* storage) {
  return new Tensor{{shape, shape + rank}, type, offset, storage};
}
int aclDestroyTensor(Tensor* tensor) { return delete tensor, 0; }
// An output whose shape depends on values, as in x[mask], keeps the largest shape it could have.
int aclGetViewShape(Tensor* tensor, int64_t** shape, uint64_t* rank) {
  *shape = new int64_t[*rank = tensor->shape.size()];
  return std::copy(tensor->shape.begin(), tensor->shape.end(), *shape), 0;
}
std::vector<Tensor*>* aclCreateTensorList(Tensor** tensors, uint64_t count) { return new std::vector(tensors, tensors + count); }
int aclDestroyTensorList(std::vector<Tensor*>* list) {
  if (list) for (auto* tensor : *list) delete tensor;
  return delete list, 0;
}
double* aclCreateScalar(void* value, int type) {
  return new double(type == 11 ? *static_cast<double*>(value) : type == 9 ? *static_cast<int64_t*>(value) : *static_cast<char*>(value));
}
int aclDestroyScalar(double* scalar) { return delete scalar, 0; }
int64_t* aclCreateIntArray(const int64_t* values, uint64_t count) { return new int64_t(count ? values[0] : 0); }
int aclDestroyIntArray(int64_t* first) { return delete first, 0; }

int devsim_run_operator(void*, uint64_t, Plan* plan, void* stream) {
  launch(stream_of(stream), plan ? plan->cost : kernel_cost(), plan ? plan->action : nullptr);
  return delete plan, 0;
}
int aclnnSleepGetWorkspaceSize(int64_t* cycles, uint64_t*, Plan** plan) { return *plan = new Plan{*cycles}, 0; }
int aclnnInplaceOneGetWorkspaceSize(Tensor* self, uint64_t*, Plan** plan) { return *plan = plan_fill(self, 1), 0; }
int aclnnInplaceZeroGetWorkspaceSize(Tensor* self, uint64_t*, Plan** plan) { return *plan = plan_fill(self, 0), 0; }
int aclnnInplaceFillScalarGetWorkspaceSize(Tensor* self, double* value, uint64_t*, Plan** plan) {
  return *plan = plan_fill(self, *value), 0;
}
int aclnnInplaceCopyGetWorkspaceSize(Tensor* self, Tensor* source, uint64_t*, Plan** plan) {
  return *plan = self->count() == source->count() ? plan_copy(self, source) : nullptr, 0;
}
// HCCL pads the flat inputs of all_gather at their end.
int aclnnConstantPadNdGetWorkspaceSize(Tensor* self, void*, void*, Tensor* out, uint64_t*, Plan** plan) {
  return *plan = self->count() <= out->count() ? plan_copy(out, self) : nullptr, 0;
}
#define MATMUL(name) \
  int name(Tensor* left, Tensor*, Tensor* out, int, uint64_t*, Plan** plan) { return *plan = plan_matmul(left, out), 0; }
MATMUL(aclnnMatmulGetWorkspaceSize) MATMUL(aclnnMmGetWorkspaceSize) MATMUL(aclnnBatchMatMulGetWorkspaceSize)
int aclnnAddmmGetWorkspaceSize(Tensor*, Tensor* left, Tensor*, double*, double*, Tensor* out, int, uint64_t*, Plan** plan) {
  return *plan = plan_matmul(left, out), 0;
}

// HCCL
int HcclGetRootInfo(char* id) { return sprintf(id, "%x-%x", getpid(), std::random_device()()), 0; }
int HcclCommInitRootInfo(int size, const char* id, int rank, Group** group) { return *group = new Group{id, rank, size}, 0; }
int HcclCommInitRootInfoConfig(int size, const char* id, int rank, void*, Group** group) {
  return HcclCommInitRootInfo(size, id, rank, group);
}
int HcclGetCommName(Group* group, char* name) { return strcpy(name, group->id.c_str()), 0; }
int HcclGetCommAsyncError(Group*, int* error) { return *error = 0, 0; }
int HcclGroupStart() { return group_depth++, 0; }
int HcclGroupEnd() {
  if (--group_depth == 0)
    for (auto& [stream, exchanges] : std::exchange(grouped, {})) transfer(stream, std::move(exchanges));
  return 0;
}
int HcclSend(void* from, uint64_t count, int type, int peer, Group* group, void* stream) {
  return issue(stream, send(group, from, size_of(count, type), peer));
}
int HcclRecv(void* to, uint64_t count, int type, int peer, Group* group, void* stream) {
  return issue(stream, receive(group, to, size_of(count, type), peer));
}
int HcclBatchSendRecv(SendOrReceive* items, uint32_t count, Group* group, void* stream) {
  std::vector<Exchange> exchanges;
  for (auto* item = items; item < items + count; item++) {
    size_t bytes = size_of(item->count, item->type);
    exchanges.push_back(item->receives ? receive(group, item->data, bytes, item->peer) : send(group, item->data, bytes, item->peer));
  }
  return transfer(stream_of(stream), std::move(exchanges)), 0;
}
int HcclBroadcast(void* data, uint64_t count, int type, int root, Group* group, void* stream) {
  return issue(stream, broadcast(group, data, data, size_of(count, type), root));
}
int HcclAllGather(void* from, void* to, uint64_t count, int type, Group* group, void* stream) {
  return issue(stream, all_gather(group, from, to, size_of(count, type)));
}
int HcclAlltoAll(void* from, uint64_t count, int type, void* to, uint64_t, int, Group* group, void* stream) {
  return issue(stream, all_to_all(group, from, to, size_of(count, type)));
}
int HcclAlltoAllV(char* from, uint64_t* send_counts, uint64_t* send_at, int type, char* to, uint64_t* receive_counts,
                  uint64_t* receive_at, int, Group* group, void* stream) {
  std::vector<Exchange> exchanges;
  for (int peer = 0; peer < group->size; peer++) {
    exchanges.push_back(send(group, from + size_of(send_at[peer], type), size_of(send_counts[peer], type), peer));
    exchanges.push_back(receive(group, to + size_of(receive_at[peer], type), size_of(receive_counts[peer], type), peer));
  }
  return transfer(stream_of(stream), std::move(exchanges)), 0;
}
int HcclAllReduce(void* from, void* to, uint64_t count, int type, int op, Group* group, void* stream) {
  return issue(stream, all_reduce(group, from, to, count, element_of(type), Reduce(op)));
}
int HcclReduce(void* from, void* to, uint64_t count, int type, int op, int root, Group* group, void* stream) {
  auto exchange = all_reduce(group, from, to, count, element_of(type), Reduce(op));
  if (group->rank != root) exchange.deliver = nullptr;
  return issue(stream, std::move(exchange));
}
int HcclReduceScatter(void* from, void* to, uint64_t count, int type, int op, Group* group, void* stream) {
  return issue(stream, reduce_scatter(group, from, to, count, element_of(type), Reduce(op)));
}

// CANN's profiler collects nothing, but lets torch_npu.profiler record the host's operators.
int aclprofInit(const char*, size_t) { return 0; }
void* aclprofCreateConfig() {
  static int config;
  return &config;
}
int aclprofSetConfig() { return 0; }
int aclprofStart(void*) { return 0; }
int aclprofStop(void*) { return 0; }
int aclprofDestroyConfig(void*) { return 0; }
int aclprofFinalize() { return 0; }

}  // extern "C"
