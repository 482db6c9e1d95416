// Runs a grid with one coroutine for each thread. A thread runs until it must wait, which is the
// order least kind to a missing barrier. Only a cluster's blocks run together.
#include <ucontext.h>

#include <hardware.cuh>
#include <memory>
#include <mutex>
#include <vector>

namespace fo {

Index threadIdx, blockIdx, blockDim;

namespace {

constexpr size_t kStackBytes = 64 << 10;
constexpr size_t kGuardBytes = 4 << 10;
constexpr char kPoison = char(0xff);  // NaN in every float type

// As on an H100.
constexpr fo_limits kLimits = {132, 228 << 10, 227 << 10, 16, true, true, true, 12};

struct Barrier {
  unsigned arrived = 0, generation = 0;

  // Returns the generation that ends when all have arrived.
  unsigned arrive(unsigned members) {
    const unsigned current = generation;
    if (++arrived == members) arrived = 0, ++generation;
    return current;
  }
};

struct alignas(128) Line {
  char bytes[128];
};

struct Block {
  std::vector<Line> shared;
  Barrier barrier, warps[FO_MAX_THREADS / FO_WARP];
  uint64_t offered[2][FO_MAX_THREADS];
  unsigned running;
};

struct Copy {
  char* shared;
  const char* global;
  int bytes, group;
};

struct Thread {
  ucontext_t context;
  unsigned index, block;
  bool done;
  const Barrier* awaited;
  unsigned awaited_generation, cluster_generation;
  std::vector<Copy> copies;
  int copy_groups;  // that have ended
};

const std::function<void()>* kernel;
LaunchShape shape;
const char* first_fault;
std::vector<Block> blocks;
std::vector<Thread> threads;
Barrier across_blocks;
Thread* current;
ucontext_t scheduler;

Block& own_block() { return blocks[current->block]; }

void await(const Barrier& barrier, unsigned generation) {
  if (barrier.generation != generation) return;
  current->awaited = &barrier;
  current->awaited_generation = generation;
  swapcontext(&current->context, &scheduler);
}

void thread_main() {
  (*kernel)();
  current->done = true;
  Block& block = own_block();
  if (--block.running == 0)
    memset(block.shared.data(), kPoison, block.shared.size() * sizeof(Line));
}

void start_threads(unsigned block_count) {
  static std::vector<std::unique_ptr<char[]>> stacks;
  blocks.assign(block_count, Block());
  for (Block& block : blocks) {
    block.shared.resize((shape.shared_bytes + kGuardBytes) / sizeof(Line) + 1);
    memset(block.shared.data(), kPoison, block.shared.size() * sizeof(Line));
    block.running = shape.threads;
  }
  across_blocks = Barrier();
  threads.assign(size_t(block_count) * shape.threads, Thread());
  while (stacks.size() < threads.size()) stacks.emplace_back(new char[kStackBytes]);
  for (size_t i = 0; i < threads.size(); ++i) {
    Thread& thread = threads[i];
    thread.index = i % shape.threads;
    thread.block = i / shape.threads;
    getcontext(&thread.context);
    thread.context.uc_stack = {stacks[i].get(), 0, kStackBytes};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, thread_main, 0);
  }
}

void run_together(unsigned first_block, unsigned block_count) {
  start_threads(block_count);
  // Each sweep turns round, so that no thread can count on running after its neighbour.
  for (size_t left = threads.size(), sweep = first_block; left > 0; ++sweep) {
    bool moved = false;
    for (size_t i = 0; i < threads.size(); ++i) {
      current = &threads[sweep % 2 ? threads.size() - 1 - i : i];
      const Barrier* awaited = current->awaited;
      if (current->done || (awaited && awaited->generation == current->awaited_generation))
        continue;
      current->awaited = nullptr;
      threadIdx.x = current->index;
      blockIdx.x = first_block + current->block;
      swapcontext(&scheduler, &current->context);
      moved = true;
      left -= current->done;
    }
    if (!moved) return report("threads wait at a barrier that others never reach");
  }
}

}  // namespace

void report(const char* fault) {
  if (!first_fault) first_fault = fault;
}

void check_access(const char* address, size_t bytes, size_t alignment) {
  if (reinterpret_cast<uintptr_t>(address) % alignment != 0) report("misaligned access");
  const uintptr_t end = uintptr_t(address) + bytes - uintptr_t(shared_memory());
  if (end > size_t(shape.shared_bytes) && end <= shape.shared_bytes + kGuardBytes) {
    report("access past the end of shared memory");
  }
}

char* shared_memory() { return own_block().shared.data()->bytes; }

const char* shared_memory_of(int cluster_rank) { return blocks[cluster_rank].shared.data()->bytes; }

// Until the wait, what was there is gone and what comes has not arrived.
void start_copy(char* shared, const char* global, int bytes) {
  check_access(shared, bytes, bytes);
  check_access(global, bytes, bytes);
  memset(shared, kPoison, bytes);
  current->copies.push_back({shared, global, bytes, current->copy_groups});
}

void end_copy_group() { ++current->copy_groups; }

void finish_copies_but(int latest_groups) {
  auto& copies = current->copies;
  auto next = copies.begin();
  for (; next != copies.end() && next->group < current->copy_groups - latest_groups; ++next)
    memcpy(next->shared, next->global, next->bytes);
  copies.erase(copies.begin(), next);
}

uint64_t exchange_in_warp(uint64_t bits, int lane_bits) {
  if (lane_bits >= FO_WARP) report("shuffle beyond the warp");
  Barrier& warp = own_block().warps[current->index / FO_WARP];
  uint64_t* offered = own_block().offered[warp.generation % 2];
  offered[current->index] = bits;
  await(warp, warp.arrive(FO_WARP));
  return offered[current->index ^ (lane_bits % FO_WARP)];
}

void sync_block() { await(own_block().barrier, own_block().barrier.arrive(shape.threads)); }

void arrive_at_cluster() { current->cluster_generation = across_blocks.arrive(threads.size()); }

void wait_for_cluster() { await(across_blocks, current->cluster_generation); }

bool run_grid(const std::function<void()>& body, const LaunchShape& wanted, fo_error* error) {
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  kernel = &body;
  shape = wanted;
  first_fault = nullptr;
  blockDim.x = shape.threads;
  if (shape.shared_bytes > kLimits.shared_per_block || shape.cluster > kLimits.max_cluster ||
      shape.blocks % shape.cluster != 0 || shape.threads > FO_MAX_THREADS) {
    report("launch shape beyond the device's limits");
  }
  for (unsigned first = 0; first < shape.blocks && !first_fault; first += shape.cluster) {
    run_together(first, shape.cluster);
  }
  return !first_fault || fo_fail(error, FO_ERROR_DEVICE, "emulator: %s", first_fault);
}

}  // namespace fo

bool fo_cuda_get_limits(int, fo_limits* limits, fo_error*) {
  *limits = fo::kLimits;
  return true;
}
