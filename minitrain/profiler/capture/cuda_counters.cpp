// The five of the caching allocator's counters that a reading needs. It takes no CUDA headers.
#include <c10/core/CachingDeviceAllocator.h>

// Returned by value: the garbage collector may take another reading before Python has used this.
struct Counters {
  int64_t live, peak, blocks, allocations, reserved;
};

extern "C" Counters mt_read(int device, bool reset_peak) try {
  constexpr auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  auto* allocator = c10::getDeviceAllocator(c10::kCUDA);
  auto stats = allocator->getDeviceStats(device);
  if (reset_peak) allocator->resetPeakStats(device);
  auto size = stats.allocated_bytes[all], count = stats.allocation[all];
  return {size.current, size.peak, count.current, count.allocated, stats.reserved_bytes[all].peak};
} catch (const std::exception&) {  // which would abort the process, on its way through ctypes
  return {-1};
}

extern "C" int64_t mt_live(int device) { return mt_read(device, false).live; }
