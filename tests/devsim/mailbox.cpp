#include "mailbox.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>

namespace sim {

namespace {

constexpr int kSlots = 2048;
constexpr long kFree = 0;

// The file is sparse, and a message takes the first free slot, so few of its pages ever exist.
struct Mailbox {
  std::atomic<int> slots_used;
  struct {
    std::atomic<long> ticket;  // kFree, or one more than the sequence of the message in this slot
    Arrival arrival;
    size_t bytes;
  } slots[kSlots];
  char payloads[kSlots][kPayloadLimit];

  // The first slot with this ticket, or -1.
  int find(long ticket) const {
    for (int slot = 0, used = slots_used; slot < used; slot++)
      if (slots[slot].ticket == ticket) return slot;
    return -1;
  }
};

[[noreturn]] void fail(const Address& address, const char* why) {
  fprintf(stderr, "devsim: the mailbox %s %s\n", address.mailbox.c_str(), why);
  abort();
}

Mailbox& mailbox_of(const Address& address) {
  static auto* mapped = new std::map<std::string, Mailbox*>;  // never destroyed, as the poller outlives main
  auto& mailbox = (*mapped)[address.mailbox];
  if (mailbox) return *mailbox;
  int file = open((std::string(getenv("DEVSIM_DIR")) + "/" + address.mailbox).c_str(), O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, sizeof(Mailbox))) fail(address, "cannot be created");
  void* memory = mmap(nullptr, sizeof(Mailbox), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
  close(file);
  if (memory == MAP_FAILED) fail(address, "cannot be mapped");
  madvise(memory, sizeof(Mailbox), MADV_RANDOM);  // reading ahead would fill megabytes with zeros at each first use
  return *(mailbox = static_cast<Mailbox*>(memory));
}

}  // namespace

void post(const Address& address, Arrival arrival, const std::string& payload) {
  auto& mailbox = mailbox_of(address);
  int slot = mailbox.find(kFree);
  if (slot < 0) {
    if (mailbox.slots_used == kSlots) fail(address, "is full");
    slot = mailbox.slots_used++;
  }
  mailbox.slots[slot].arrival = arrival;
  mailbox.slots[slot].bytes = payload.copy(mailbox.payloads[slot], kPayloadLimit);
  mailbox.slots[slot].ticket = address.sequence + 1;
}

bool arrived(const Address& address) { return mailbox_of(address).find(address.sequence + 1) >= 0; }

std::string collect(const Address& address, Arrival* arrival) {
  auto& mailbox = mailbox_of(address);
  int slot = mailbox.find(address.sequence + 1);
  *arrival = mailbox.slots[slot].arrival;
  std::string payload(mailbox.payloads[slot], mailbox.slots[slot].bytes);
  mailbox.slots[slot].ticket = kFree;
  return payload;
}

}  // namespace sim
