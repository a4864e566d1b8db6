// How a kernel tells the host of bad input, without anyone waiting for it: the host's next launch
// finds the record, and raises. Mirrored in dg_aot/cuda/faults.py.
#pragma once

#include "common/types.cuh"

namespace dg {

// An entry of a tensor, and the range that it had to lie in.
struct BadEntry {
  int index, value, low, high;
};

// It lies in the host's memory.
struct Fault {
  int code;  // 0 while there is none
  BadEntry entry;
};

struct Reporter {
  Fault* fault;  // null where the input comes from a kernel of ours, and is not checked
  int code;      // tells the host which operation this is

  // The first fault stays until the host has read it.
  DG_DEVICE bool is_free() const { return fault && !*static_cast<volatile int*>(&fault->code); }

  DG_DEVICE void post(BadEntry entry) const {
    fault->entry = entry;
    __threadfence_system();
    *static_cast<volatile int*>(&fault->code) = code;
  }
};

// Each group's count of rows, or its end, and the rules that those must keep.
struct Bounds {
  const u8* data;
  int bytes, entries;
  int limit;
  bool are_ends;        // so none is below the one before it
  bool starts_at_zero;  // the first entry is no group's end, but the first group's start

  DG_DEVICE int at(int index) const { return load_index(data, bytes, index); }

  DG_DEVICE bool is_bad(int index, BadEntry& entry) const {
    const int before = at(max(index - 1, 0));
    const int low = are_ends && index ? before : 0, high = starts_at_zero && !index ? 0 : limit;
    entry = {index, at(index), low, high};
    return entry.value < entry.low || entry.value > entry.high;
  }

  // Each of kThreads threads checks its share.
  template <int kThreads>
  DG_DEVICE bool finds_bad(int thread) const {
    bool found = false;
    BadEntry entry;
#pragma unroll 1
    for (int i = thread; i < entries; i += kThreads) found |= is_bad(i, entry);
    return found;
  }

  // Reports the first bad entry, of which there must be one. One thread of the grid calls it.
  DG_DEVICE void report(const Reporter& reporter) const {
    if (!reporter.is_free()) return;
    BadEntry entry;
#pragma unroll 1
    for (int i = 0; i < entries && !is_bad(i, entry); ++i) {}
    reporter.post(entry);
  }
};

}  // namespace dg
