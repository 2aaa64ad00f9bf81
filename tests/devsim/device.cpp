#include "device.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

namespace sim {

Counters counters;

namespace {

struct Block {
  size_t bytes;
  int device;
};

// Never destroyed: libraries still call in while the process exits.
struct State {
  std::mutex lock;
  std::condition_variable stalled;
  std::vector<Stream*> streams, busy;
  std::map<int, Stream*> defaults;
  std::map<const char*, Block> blocks;
  std::map<int, size_t> used;
  std::map<std::pair<int, int>, MarkPtr> last_started;  // by device and work queue
  int shared = 0;  // how often a stream has found no idle work queue
  std::vector<std::string> range_names;
  std::string range_log;
  bool polling = false;
};
State& state() {
  static auto* s = new State;
  return *s;
}

double bytes_per_ns(const Exchange& exchange, int here, int peer) {
  static const double usual = setting("DEVSIM_LINK_GB_PER_S", 1), slow = setting("DEVSIM_SLOW_GB_PER_S", usual / 4);
  static const int from = setting("DEVSIM_SLOW_FROM", -1), to = setting("DEVSIM_SLOW_TO", -1);
  if (exchange.direction == Exchange::incoming) std::swap(here, peer);
  return exchange.direction != Exchange::collective && here == from && peer == to ? slow : usual;
}

bool busy(const Stream& stream) { return !stream.ops.empty() || stream.free_at > now(); }

// A stream keeps its work queue while it is busy. An idle one takes a queue that no busy stream has, if there is one.
int choose_work_queue(const Stream& stream, int count) {
  if (count == 1) return 0;
  if (stream.queue >= 0 && busy(stream)) return stream.queue;
  std::vector<bool> taken(count);
  for (auto* other : state().streams)
    if (other->device == stream.device && other->queue >= 0 && busy(*other)) taken[other->queue] = true;
  auto free = std::find(taken.begin(), taken.end(), false);
  return free != taken.end() ? free - taken.begin() : state().shared++ % count;
}

// The ops of a work queue start in the host's order, whichever streams they are on. An untimed event is exempt.
void join_work_queue(Stream& stream, Op& op) {
  static const int count = setting("CUDA_DEVICE_MAX_CONNECTIONS", default_work_queues);
  if (count < 1 || (op.mark && !op.timed && !op.cost)) return;
  stream.queue = choose_work_queue(stream, count);
  op.started = std::make_shared<Mark>();
  op.ahead = std::exchange(state().last_started[{stream.device, stream.queue}], op.started);
}

// Fixes the finish time of the op at the head of a stream, if all it depends on is known.
bool resolve(Stream& stream, Op& op) {
  if ((op.after && !op.after->at) || (op.ahead && !op.ahead->at)) return false;
  Ns start = std::max({stream.free_at, op.queued, op.after ? op.after->at : 0, op.ahead ? op.ahead->at : 0});
  if (op.started) op.started->at = start;
  if (!op.posted) {
    for (auto& exchange : op.exchanges) {
      exchange.prepare(exchange);
      for (auto& [address, payload] : exchange.post) post(address, {start, stream.device}, payload);
    }
    op.posted = true;
  }
  for (auto& exchange : op.exchanges)
    if (!std::all_of(exchange.expect.begin(), exchange.expect.end(), arrived)) return false;

  static const double latency = setting("DEVSIM_LINK_LATENCY_US", 20) * 1e3;
  Ns finish = start + op.cost;
  for (auto& exchange : op.exchanges) {
    Ns all_ready = start;
    Arrival peer{};
    std::vector<Bytes> payloads;
    for (auto& address : exchange.expect) {
      payloads.push_back(collect(address, &peer));
      all_ready = std::max(all_ready, peer.at);
    }
    if (exchange.deliver) exchange.deliver(payloads);
    Ns on_wire = latency + exchange.wire_bytes / bytes_per_ns(exchange, stream.device, peer.device);
    finish = std::max(finish, all_ready + on_wire);
  }
  if (op.action) op.action();
  if (op.mark) op.mark->at = finish;
  if (stream.free_at) stream.idle_ns += std::max<Ns>(0, op.queued - stream.free_at);
  stream.work_ns += op.cost;
  stream.free_at = finish;
  return true;
}

// Resolves every op that can be, and says whether there was one.
bool advance() {
  auto& busy = state().busy;
  bool any = false;
  for (bool moved = true; moved; any |= moved) {
    moved = false;
    for (auto* stream : busy)
      for (; !stream->ops.empty() && resolve(*stream, stream->ops.front()); moved = true)
        stream->ops.pop_front();
  }
  std::erase_if(busy, [](Stream* stream) { return stream->ops.empty(); });
  return any;
}

// In a row of transfers, each needs an answer from the peers. A slow answer would make the row end later than its events say.
// So this polls quickly while they answer, and backs off once they stop.
void poll_peers() {
  constexpr int kQuickUs = 5, kSlowUs = 200;
  prctl(PR_SET_TIMERSLACK, 1000);
  for (int pause_us = kSlowUs;; usleep(pause_us)) {
    std::unique_lock held(state().lock);
    state().stalled.wait(held, [] { return !state().busy.empty(); });
    pause_us = advance() ? kQuickUs : std::min(2 * pause_us, kSlowUs);
  }
}

Bytes payload_of(const void* from, size_t bytes) {
  return bytes <= kPayloadLimit ? Bytes(static_cast<const char*>(from), bytes) : Bytes();
}

void unpack(void* to, const Bytes& payload) { memcpy(to, payload.data(), payload.size()); }

Address address(Group* group, char kind, long sequence, int from, int to) {
  return {group->id + "." + kind + std::to_string(from) + "-" + std::to_string(to), sequence};
}

// Every rank posts `part(peer)` to every rank, itself included; payloads arrive in rank order.
Exchange collective(Group* group, size_t wire_bytes, std::function<Bytes(int)> part) {
  Exchange exchange;
  long sequence = group->collectives++;
  exchange.wire_bytes = wire_bytes;
  for (int peer = 0; peer < group->size; peer++)
    exchange.expect.push_back(address(group, 'c', sequence, peer, group->rank));
  exchange.prepare = [=](Exchange& self) {
    for (int peer = 0; peer < group->size; peer++)
      self.post[address(group, 'c', sequence, group->rank, peer)] = part(peer);
  };
  return exchange;
}

auto concatenate_into(void* to) {
  return [=](const std::vector<Bytes>& parts) {
    auto* cursor = static_cast<char*>(to);
    for (auto& part : parts) unpack(cursor, part), cursor += part.size();
  };
}

template <class T>
void combine(void* to, const std::vector<Bytes>& parts, Reduce how) {
  for (size_t i = 0; i < parts[0].size() / sizeof(T); i++) {
    auto at = [&](size_t part) { return reinterpret_cast<const T*>(parts[part].data())[i]; };
    T value = at(0);
    for (size_t part = 1; part < parts.size(); part++)
      value = how == Reduce::max       ? std::max(value, at(part))
              : how == Reduce::min     ? std::min(value, at(part))
              : how == Reduce::product ? T(value * at(part))
                                       : T(value + at(part));
    static_cast<T*>(to)[i] = how == Reduce::mean ? T(value / T(parts.size())) : value;
  }
}

auto reduce_into(void* to, Element element, Reduce how) {
  return [=](const std::vector<Bytes>& parts) {
    switch (element) {
      case Element::i8: return combine<int8_t>(to, parts, how);
      case Element::u8: return combine<uint8_t>(to, parts, how);
      case Element::i32: return combine<int32_t>(to, parts, how);
      case Element::i64: return combine<int64_t>(to, parts, how);
      case Element::f32: return combine<float>(to, parts, how);
      case Element::f64: return combine<double>(to, parts, how);
      case Element::half: return unpack(to, parts[0]);
    }
  };
}

const char* slice(const void* base, size_t index, size_t bytes) {
  return static_cast<const char*>(base) + index * bytes;
}

}  // namespace

Ns now() {
  timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1'000'000'000LL + t.tv_nsec;
}

double setting(const char* name, double fallback) {
  const char* text = getenv(name);
  return text ? atof(text) : fallback;
}

Stream* new_stream(int device) {
  std::lock_guard held(state().lock);
  return state().streams.emplace_back(new Stream{device});
}

Stream* default_stream(int device) {
  std::lock_guard held(state().lock);
  auto& stream = state().defaults[device];
  if (!stream) stream = state().streams.emplace_back(new Stream{device});
  return stream;
}

void submit(Stream* stream, Op op) {
  auto& s = state();
  op.queued = now();
  counters.work_ns += op.cost;
  std::lock_guard held(s.lock);
  join_work_queue(*stream, op);
  if (stream->ops.empty()) {
    if (resolve(*stream, op)) return;
    s.busy.push_back(stream);
  }
  stream->ops.push_back(std::move(op));
  if (!std::exchange(s.polling, true)) std::thread(poll_peers).detach();
  s.stalled.notify_one();
}

void run_for(Stream* stream, Ns cost, std::function<void()> action) {
  submit(stream, {.cost = cost, .action = std::move(action)});
}

void keep_thread_busy(double launches) {
  static const Ns each = setting("DEVSIM_LAUNCH_US", 0) * 1e3;
  for (Ns until = each ? now() + launches * each : 0; until && now() < until;) {}
}

void launch(Stream* stream, Ns cost, std::function<void()> action) {
  static const size_t depth = setting("DEVSIM_LAUNCH_QUEUE", default_launch_queue);
  keep_thread_busy(1);
  counters.kernels++;
  MarkPtr end, oldest;
  if (depth) {
    std::lock_guard held(state().lock);
    end = stream->launched.emplace_back(std::make_shared<Mark>());
    if (stream->launched.size() > depth) {
      oldest = stream->room = stream->launched.front();
      stream->launched.pop_front();
    }
  }
  if (oldest) block_until(oldest);
  submit(stream, {.cost = cost, .action = std::move(action), .mark = end});
}

void await_launch(Stream* stream) {
  std::unique_lock held(state().lock);
  MarkPtr room = stream->room;
  held.unlock();
  if (room) block_until(room);
}

Ns kernel_cost() {
  static const Ns cost = setting("DEVSIM_KERNEL_US", 2) * 1e3;
  return cost;
}

Ns matmul_cost(double m, double n, double k, double batch) {
  static const double flops_per_ns = setting("DEVSIM_TFLOPS", 1) * 1e3;
  return kernel_cost() + Ns(2 * m * n * k * batch / flops_per_ns);
}

MarkPtr mark(Stream* stream, bool timed) {
  auto point = std::make_shared<Mark>();
  submit(stream, {.mark = point, .timed = timed});
  return point;
}

void wait_for(Stream* stream, MarkPtr point) { submit(stream, {.after = std::move(point)}); }

bool reached(const MarkPtr& point) {
  std::lock_guard held(state().lock);
  return point->at && point->at <= now();
}

void block_until(const MarkPtr& point) {
  while (!reached(point)) usleep(20);
}

void drain(int device) {
  std::vector<Stream*> streams;
  {
    std::lock_guard held(state().lock);
    streams = state().streams;
  }
  for (auto* stream : streams)
    if (stream->device == device) block_until(mark(stream));
}

size_t bytes_total() {
  static const size_t total = setting("DEVSIM_MEMORY_MIB", 65536) * (1 << 20);
  return total;
}

size_t bytes_free(int device) {
  std::lock_guard held(state().lock);
  return bytes_total() - state().used[device];
}

void* allocate(int device, size_t bytes) {
  if (bytes > bytes_free(device)) return nullptr;
  bytes = std::max<size_t>(bytes, 1);
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) return nullptr;
  std::lock_guard held(state().lock);
  state().blocks[static_cast<char*>(block)] = {bytes, device};
  state().used[device] += bytes;
  counters.allocations++;
  return block;
}

void release(void* pointer) {
  int device = device_of(pointer);
  if (device < 0) return;
  drain(device);
  std::lock_guard held(state().lock);
  auto block = state().blocks.extract(static_cast<char*>(pointer)).mapped();
  state().used[device] -= block.bytes;
  munmap(pointer, block.bytes);
}

int device_of(const void* pointer) {
  std::lock_guard held(state().lock);
  auto* address = static_cast<const char*>(pointer);
  auto found = state().blocks.upper_bound(address);
  if (found == state().blocks.begin()) return -1;
  --found;
  return address < found->first + found->second.bytes ? found->second.device : -1;
}

void copy(Stream* stream, void* to, const void* from, size_t bytes) {
  Ns cost = kernel_cost() + bytes / 20;  // 20 GB/s
  if (device_of(from) < 0)
    return run_for(stream, cost, [to, staged = payload_of(from, bytes)] { unpack(to, staged); });
  run_for(stream, cost, [=] { unpack(to, payload_of(from, bytes)); });
}

size_t width(Element element) {
  switch (element) {
    case Element::i8: case Element::u8: return 1;
    case Element::half: return 2;
    case Element::i32: case Element::f32: return 4;
    default: return 8;
  }
}

Group* split(Group* parent, int color, int key) {
  std::vector<std::pair<int, int>> members;  // (key, rank in the parent)
  int mine[] = {color, key};
  auto exchange = collective(parent, 0, [&](int) { return payload_of(mine, sizeof mine); });
  exchange.deliver = [&](const std::vector<Bytes>& parts) {
    for (int rank = 0; rank < parent->size; rank++) {
      auto* theirs = reinterpret_cast<const int*>(parts[rank].data());
      if (theirs[0] == color) members.emplace_back(theirs[1], rank);
    }
  };
  auto* stream = new_stream(-1);
  submit(stream, {.exchanges = {exchange}});
  block_until(mark(stream));
  auto id = parent->id + "_" + std::to_string(parent->splits++) + "_" + std::to_string(color);
  if (color < 0) return nullptr;
  std::sort(members.begin(), members.end());
  int rank = std::find(members.begin(), members.end(), std::pair{key, parent->rank}) - members.begin();
  return new Group{id, rank, int(members.size())};
}

Exchange send(Group* group, const void* from, size_t bytes, int peer) {
  long sequence = group->sent[peer]++;
  auto name = address(group, 's', sequence, group->rank, peer);
  return {.expect = {address(group, 'r', sequence, group->rank, peer)},
          .prepare = [=](Exchange& self) { self.post[name] = payload_of(from, bytes); },
          .wire_bytes = bytes,
          .direction = Exchange::outgoing};
}

Exchange receive(Group* group, void* to, size_t bytes, int peer) {
  long sequence = group->received[peer]++;
  auto name = address(group, 'r', sequence, peer, group->rank);
  return {.expect = {address(group, 's', sequence, peer, group->rank)},
          .prepare = [=](Exchange& self) { self.post[name] = ""; },
          .deliver = concatenate_into(to),
          .wire_bytes = bytes,
          .direction = Exchange::incoming};
}

Exchange broadcast(Group* group, const void* from, void* to, size_t bytes, int root) {
  auto exchange = collective(group, bytes, [=](int) { return group->rank == root ? payload_of(from, bytes) : ""; });
  exchange.deliver = concatenate_into(to);
  return exchange;
}

Exchange all_gather(Group* group, const void* from, void* to, size_t bytes) {
  auto exchange = collective(group, bytes * (group->size - 1), [=](int) { return payload_of(from, bytes); });
  exchange.deliver = concatenate_into(to);
  return exchange;
}

Exchange all_to_all(Group* group, const void* from, void* to, size_t bytes) {
  auto exchange = collective(group, bytes * (group->size - 1),
                             [=](int peer) { return payload_of(slice(from, peer, bytes), bytes); });
  exchange.deliver = concatenate_into(to);
  return exchange;
}

Exchange all_reduce(Group* group, const void* from, void* to, size_t count, Element element, Reduce how) {
  size_t bytes = count * width(element);
  auto exchange = collective(group, 2 * bytes * (group->size - 1) / group->size,
                             [=](int) { return payload_of(from, bytes); });
  exchange.deliver = reduce_into(to, element, how);
  return exchange;
}

Exchange reduce_scatter(Group* group, const void* from, void* to, size_t count, Element element, Reduce how) {
  auto exchange = all_to_all(group, from, to, count * width(element));
  exchange.deliver = reduce_into(to, element, how);
  return exchange;
}

void transfer(Stream* stream, std::vector<Exchange> exchanges) {
  keep_thread_busy(1);
  counters.transfers++;
  submit(stream, {.exchanges = std::move(exchanges)});
}

uint64_t start_range(const char* name) {
  std::lock_guard held(state().lock);
  state().range_log += "+" + state().range_names.emplace_back(name) + "\n";
  return state().range_names.size();
}

void end_range(uint64_t id) {
  std::lock_guard held(state().lock);
  state().range_log += "-" + state().range_names.at(id - 1) + "\n";
}

// For how long the stream that has done most work had nothing queued.
Ns idle_ns() {
  std::lock_guard held(state().lock);
  auto& streams = state().streams;
  return streams.empty() ? 0 : (*std::ranges::max_element(streams, {}, &Stream::work_ns))->idle_ns;
}

}  // namespace sim

extern "C" const char* devsim_ranges() { return sim::state().range_log.c_str(); }

extern "C" long devsim_counter(const char* name) {
#define COUNTER(field) if (!strcmp(name, #field)) return sim::counters.field;
  COUNTER(host_syncs) COUNTER(events_live) COUNTER(events_created) COUNTER(event_records)
  COUNTER(kernels) COUNTER(transfers) COUNTER(allocations) COUNTER(device_mask)
  COUNTER(profiler_starts) COUNTER(profiler_stops)
  if (!strcmp(name, "work_us")) return sim::counters.work_ns / 1000;  // ctypes takes the result for an int
  if (!strcmp(name, "idle_us")) return sim::idle_ns() / 1000;
  return -1;
}
