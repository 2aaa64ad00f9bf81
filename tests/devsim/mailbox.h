// Passes the ranks' parts of a transfer between their processes, through memory that is mapped from DEVSIM_DIR.
// It takes no lock, so a rank that is stopped or killed holds up only the transfers that need it.
#pragma once
#include <cstddef>
#include <cstdint>
#include <string>

namespace sim {

// Larger copies and transfers take their time but move no data.
constexpr size_t kPayloadLimit = 1 << 20;

// A mailbox has one sender and one receiver. Its messages may be collected in any order.
struct Address {
  std::string mailbox;
  long sequence;
  auto operator<=>(const Address&) const = default;
};

// When, and on which device, a peer reached a transfer.
struct Arrival {
  int64_t at;
  int device;
};

// Only one thread of a process may be in these at a time.
void post(const Address&, Arrival, const std::string& payload);
bool arrived(const Address&);
std::string collect(const Address&, Arrival*);

}  // namespace sim
