// An accelerator that keeps time but does no arithmetic.
//
// Work queues on streams and finishes at a modelled time on the host's monotonic clock, so the
// host runs ahead of the device as it does on hardware. Ranks meet through mailbox.h.
#pragma once
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "mailbox.h"

namespace sim {

using Ns = int64_t;
using Bytes = std::string;

Ns now();
double setting(const char* name, double fallback);

// A point in a stream. `at` stays 0 until everything before it has a known finish time.
struct Mark {
  Ns at = 0;
  bool captured = false;
};
using MarkPtr = std::shared_ptr<Mark>;

// One rank's part in a transfer: it finishes once every message in `expect` has been posted.
struct Exchange {
  std::map<Address, Bytes> post;
  std::vector<Address> expect;
  std::function<void(Exchange&)> prepare;
  std::function<void(const std::vector<Bytes>&)> deliver;
  size_t wire_bytes = 0;
  enum { collective, outgoing, incoming } direction = collective;
};

struct Op {
  Ns queued = 0, cost = 0;
  std::function<void()> action;
  MarkPtr after, mark;
  std::vector<Exchange> exchanges;
  bool timed = false, posted = false;
  MarkPtr ahead, started;  // the start of the op before it in its work queue, and its own
};

struct Stream {
  int device = 0;
  Ns free_at = 0, work_ns = 0, idle_ns = 0;
  std::deque<Op> ops;
  int queue = -1;
  std::deque<MarkPtr> launched;  // the ends of its latest kernels, if the launch queue has a limit
  MarkPtr room;                  // when the latest launch had room in that queue
};

// Each driver defines this. Zero means that every stream has a work queue of its own.
extern const int default_work_queues;
// And this: how many kernels a stream holds before a launch blocks. Zero means any number.
extern const int default_launch_queue;

Stream* new_stream(int device);
Stream* default_stream(int device);
void submit(Stream*, Op);
void run_for(Stream*, Ns cost, std::function<void()> action = nullptr);
void keep_thread_busy(double launches);  // for as long as that many launches take the host
void launch(Stream*, Ns cost, std::function<void()> action = nullptr);
void await_launch(Stream*);  // until the launch that has met its full queue, if any, has returned
Ns kernel_cost();
Ns matmul_cost(double m, double n, double k, double batch = 1);
MarkPtr mark(Stream*, bool timed = false);
void wait_for(Stream*, MarkPtr);
bool reached(const MarkPtr&);
void block_until(const MarkPtr&);
void drain(int device);

void* allocate(int device, size_t bytes);  // null when the device is full
void release(void*);
int device_of(const void*);  // -1 for host memory
size_t bytes_free(int device);
size_t bytes_total();
void copy(Stream*, void* to, const void* from, size_t bytes);

enum class Element { i8, u8, i32, i64, f32, f64, half };
enum class Reduce { sum, product, max, min, mean };
size_t width(Element);

struct Group {
  std::string id;
  int rank = 0, size = 1, splits = 0;
  long collectives = 0;
  std::map<int, long> sent, received;
};

Group* split(Group*, int color, int key);
Exchange send(Group*, const void* from, size_t bytes, int peer);
Exchange receive(Group*, void* to, size_t bytes, int peer);
Exchange broadcast(Group*, const void* from, void* to, size_t bytes, int root);
Exchange all_gather(Group*, const void* from, void* to, size_t bytes);
Exchange all_to_all(Group*, const void* from, void* to, size_t bytes_per_peer);
Exchange all_reduce(Group*, const void* from, void* to, size_t count, Element, Reduce);
Exchange reduce_scatter(Group*, const void* from, void* to, size_t count, Element, Reduce);
void transfer(Stream*, std::vector<Exchange>);

// NVTX and MSTX ranges. Python reads them through devsim_ranges(), as lines of "+name" and "-name".
uint64_t start_range(const char* name);
void end_range(uint64_t id);

// Read from Python through devsim_counter(name).
struct Counters {
  std::atomic<long> host_syncs, events_live, events_created, event_records, kernels, work_ns, transfers,
      allocations, device_mask, profiler_starts, profiler_stops;
};
extern Counters counters;

}  // namespace sim
