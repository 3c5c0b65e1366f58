// The counters that torch has on CUDA and lacks on the CPU, behind a C interface for ctypes.
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <new>
#include <set>
#include <thread>
#include <utility>
#include <vector>

// Python reads these where they lie, and resets the peak: a call costs three times as much.
struct Counters {
  int64_t live;
  volatile int64_t peak;
  int64_t blocks, allocations;
} mt_counters;

namespace {

// Taken twice for each tensor and seldom contended, so a mutex's second atomic is not worth it.
class SpinLock {
  std::atomic<bool> held{false};

 public:
  void lock() {
    while (held.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { held.store(false, std::memory_order_release); }
};

struct State {
  SpinLock mutex;
  // Sizes, with no malloc for each entry. Adopted blocks were made elsewhere: before we were set,
  // or by mmap, NumPy or a worker.
  ska::flat_hash_map<void*, int64_t> blocks, adopted;
  // So that each of a data set's 100,000 tensors is checked against one other. A tree is too slow
  // to search at every allocation, so it does not replace `adopted`.
  std::set<void*> adopted_in_order;
  int64_t limit = 0;
  bool logging = false;
  std::vector<int64_t> log;  // time, pointer and size of what torch's profiler cannot see
  void (*on_refusal)(int64_t) = nullptr;
  std::thread::id watcher, logger;
  c10::DeleterFnPtr stock_deleter = nullptr;  // of the blocks that torch made before we were set
};

State& state = *new State;  // never destroyed: tensors are still freed during exit
using Lock = std::lock_guard<SpinLock>;

// torch's own code runs between any two allocations, and pushes ours out of the instruction cache.
// So the usual path is one short run of code, and whatever is rare stays out of it.
#define RARE [[gnu::cold, gnu::noinline]]
#define USUAL [[gnu::always_inline]] inline

RARE void report(void* pointer, int64_t size, bool foreign) {
  // torch's profiler loses what other threads, such as gloo's, report to it.
  bool elsewhere = state.logging && state.logger != std::this_thread::get_id();
  if (!foreign && !elsewhere && c10::memoryProfilingEnabled()) {
    c10::reportMemoryUsageToProfiler(pointer, size, mt_counters.live, 0, c10::kCPU);
  } else if (state.logging) {
    auto now = std::chrono::system_clock::now().time_since_epoch();
    auto ns = std::chrono::duration_cast<std::chrono::nanoseconds>(now).count();
    state.log.insert(state.log.end(), {ns, reinterpret_cast<int64_t>(pointer), size});
  }
}

// The caller holds the lock.
USUAL void count(void* pointer, int64_t size, bool foreign) {
  // Python may reset the peak at any moment. So an old peak is never written back, and a free
  // raises it too, in case the reset overwrote this block's allocation.
  int64_t high = mt_counters.live + std::max<int64_t>(size, 0);
  if (high > mt_counters.peak) mt_counters.peak = high;
  mt_counters.live += size;
  mt_counters.blocks += size > 0 ? 1 : -1;
  if (state.logging || c10::memoryProfilingEnabled()) report(pointer, size, foreign);
}

RARE void disown(void* pointer) {
  auto found = state.adopted.find(pointer);
  if (found == state.adopted.end()) return;
  count(pointer, -found->second, true);
  state.adopted.erase(found);
  state.adopted_in_order.erase(pointer);
}

// Counts a new block, unless it would pass the limit.
USUAL bool admit(void* pointer, int64_t size) {
  Lock lock(state.mutex);
  if (state.limit && mt_counters.live + size > state.limit) return false;
  if (state.adopted.count(pointer)) disown(pointer);  // its storage has moved away from here
  state.blocks[pointer] = size;
  mt_counters.allocations++;
  count(pointer, size, false);
  return true;
}

void release(void* pointer) {
  if (!pointer) return;
  {
    Lock lock(state.mutex);
    if (auto found = state.blocks.find(pointer); found != state.blocks.end()) {
      count(pointer, -found->second, false);
      state.blocks.erase(found);
    } else {
      disown(pointer);
    }
  }
  c10::free_cpu(pointer);
}

RARE void announce_refusal(int64_t size) {
  // The callback takes the GIL, which the thread that waits for a worker might be holding.
  if (state.on_refusal && state.watcher == std::this_thread::get_id()) state.on_refusal(size);
}

RARE void refuse(void* pointer, size_t size) {
  c10::free_cpu(pointer);
  announce_refusal(size);
  // Lightning's and Accelerate's batch-size finders look for torch's own words.
  TORCH_CHECK_WITH(OutOfMemoryError, false, "CPU out of memory. Tried to allocate ", size,
                   " bytes with ", mt_counters.live, " live; profiler.limit is ", state.limit,
                   ". DefaultCPUAllocator: can't allocate memory.");
}

bool counts(void* pointer) { return state.blocks.count(pointer) || state.adopted.count(pointer); }

// Whether one of our own blocks `encloses`. Keeping them in order would slow every allocation, so
// they are scanned, and sorted only for a census: a long run of questions with none in between.
bool in_own_block(void* pointer, auto encloses) {
  static auto& sorted = *new std::vector<void*>;
  static int64_t allocations = 0, questions = 0;
  if (std::exchange(allocations, mt_counters.allocations) != mt_counters.allocations) questions = 0;
  if (++questions < 64) return std::any_of(state.blocks.begin(), state.blocks.end(), encloses);
  if (questions == 64) {
    sorted.clear();
    for (auto& block : state.blocks) sorted.push_back(block.first);
    std::sort(sorted.begin(), sorted.end());
  }
  auto next = std::upper_bound(sorted.begin(), sorted.end(), pointer);
  auto found = next == sorted.begin() ? state.blocks.end() : state.blocks.find(next[-1]);
  return found != state.blocks.end() && encloses(*found);
}

struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* pointer = nullptr;
    try {
      pointer = c10::alloc_cpu(size);
    } catch (const c10::Error&) {
      announce_refusal(size);
      throw;
    }
    if (pointer && !admit(pointer, size)) refuse(pointer, size);
    return {pointer, pointer, &release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace

extern "C" {

void mt_install() {
  // copy.deepcopy and unpickling ask for the default allocator by name, and older storages point
  // to it, so it is replaced where it stands. Like ours, it has no data of its own.
  static_assert(sizeof(CountingAllocator) == sizeof(c10::Allocator));
  state.stock_deleter = c10::GetDefaultCPUAllocator()->raw_deleter();
  c10::SetCPUAllocator(new (c10::GetDefaultCPUAllocator()) CountingAllocator, 1);
  pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); }, [] {
    state.limit = 0;  // a loader's worker is not part of the device
    state.logging = false;
    state.on_refusal = nullptr;
    state.mutex.unlock();
  });
}

bool mt_counts(void* pointer) {
  Lock lock(state.mutex);
  return counts(pointer);
}

void mt_watch(int64_t limit, void (*on_refusal)(int64_t)) {
  Lock lock(state.mutex);
  state.limit = limit;
  state.on_refusal = on_refusal;
  state.watcher = std::this_thread::get_id();
}

// True if the caller must call mt_disown when the storage dies.
bool mt_adopt(c10::StorageImpl* storage, char* pointer, int64_t size, bool shared) {
  Lock lock(state.mutex);
  if (counts(pointer)) return false;
  auto encloses = [&](const auto& block) {  // NumPy may hand back part of a known block
    auto start = static_cast<char*>(block.first);
    return start < pointer && pointer + size <= start + block.second;
  };
  auto& order = state.adopted_in_order;
  auto next = order.upper_bound(pointer);
  if (next != order.begin() && encloses(*state.adopted.find(*std::prev(next)))) return false;
  if (!shared && in_own_block(pointer, encloses)) return false;  // a worker's batch cannot be
  state.adopted[pointer] = size;
  order.insert(pointer);
  count(pointer, size, true);
  // torch's own blocks can be freed while their storage lives on, as by `resize_(0)`.
  auto& data = storage->_mutable_data_ptr_no_checks();
  return !data.compare_exchange_deleter(state.stock_deleter, &release);
}

void mt_disown(void* pointer) {
  Lock lock(state.mutex);
  disown(pointer);
}

// Starts or stops the log, and hands over rows of three: what was logged when stopping, and
// otherwise every live block. The rows are valid until the next call.
int64_t mt_rows(bool start_log, bool stop_log, int64_t** out) {
  static auto& rows = *new std::vector<int64_t>;
  Lock lock(state.mutex);
  rows.clear();
  if (stop_log) {
    rows.swap(state.log);
    state.logging = false;
  } else {
    auto add = [](const auto& block) {
      rows.insert(rows.end(), {0, reinterpret_cast<int64_t>(block.first), block.second});
    };
    std::for_each(state.blocks.begin(), state.blocks.end(), add);
    std::for_each(state.adopted.begin(), state.adopted.end(), add);
    state.logging |= start_log;
    if (start_log) state.logger = std::this_thread::get_id();
  }
  *out = rows.data();
  return rows.size();
}
}
