// Runs a grid's blocks and their threads. It is compiled once, and linked into every kernel.
#include <setjmp.h>
#include <ucontext.h>

#include <map>

#include "threads.h"

Index threadIdx, blockIdx, blockDim, gridDim;
alignas(1024) u8 dynamic_shared[256 * 1024];

// Each kernel is a library of its own. A block's whole state, its shared memory included, is that
// library's zero-initialized data, and the threads' stacks.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

namespace emulator {

Meeting warps[32], block, first_threads;
int alive;
u64 events, published_words;
bool polled;

namespace {

// The size is no power of two, or the tops of all stacks would compete for one set of the L1 cache.
constexpr int STACK_BYTES = (1 << 17) + 17 * 64;
struct Thread {
  jmp_buf resume;
  bool started, ended;
  std::vector<int*> unfenced;  // its entries in `unfenced_readers`
};
Thread threads[1024];
std::map<u64*, int> unfenced_readers;
jmp_buf scheduler;
Body body;
void** arguments;
const char* fault;
char* stacks;
constexpr const char* TOO_SOON = "blocks wait for each other";

void run_thread() {
  body(arguments);
  threads[threadIdx.x].ended = true, alive--, events++;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) void resume(int index) {
  threadIdx.x = index;
  if (_setjmp(scheduler)) return;
  if (threads[index].started) _longjmp(threads[index].resume, 1);
  threads[index].started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + index * STACK_BYTES, context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

void start_block(int count) {
  if (!stacks) stacks = (char*)malloc(1024 * STACK_BYTES);
  alive = count, block = first_threads = {};
  unfenced_readers.clear();
  for (int i = 0; i < count; i++) threads[i] = {}, warps[i / 32] = {};
}

// A block that waits for what another will write is suspended, and resumed after the others.
struct Suspended {
  std::vector<char> state;

  // The copy takes over what the state owns on the heap.
  Suspended(int count) {
    asm volatile("" ::: "memory");
    state.assign(__bss_start, _end);
    stacks = nullptr;
    new (&unfenced_readers) decltype(unfenced_readers);
    for (int i = 0; i < count; i++) new (threads + i) Thread{};
  }

  void restore(int count) const {
    const u64 published = published_words;
    free(stacks), unfenced_readers.clear();
    for (int i = 0; i < count; i++) threads[i] = {};
    memcpy(__bss_start, state.data(), state.size());
    asm volatile("" ::: "memory");
    published_words = published, fault = nullptr;
  }
};

void run_block(int count) {
  while (alive && !fault) {
    const u64 before = events + published_words;
    polled = false;
    for (int i = 0; i < count && !fault; i++) {
      const int index = blockIdx.x % 2 ? count - 1 - i : i;  // neither order may matter
      if (!threads[index].ended) resume(index);
    }
    if (events + published_words == before && !fault) fault = polled ? TOO_SOON : "deadlock";
  }
}

}  // namespace

void give_way() {
  if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void require(bool condition, const char* message) {
  if (condition) return;
  fault = message;
  _longjmp(scheduler, 1);
}

void meet(Meeting& meeting, const int& expected) {
  const int round = meeting.round;
  meeting.waiting++, events++;
  while (meeting.round == round)
    if (meeting.waiting >= expected)
      meeting.waiting = 0, meeting.round++;
    else
      give_way();
}

int Readers::operator[](u64* barrier) const { return unfenced_readers[barrier]; }

void start_reading(u64* barrier) {
  if (const auto found = unfenced_readers.find(barrier); found != unfenced_readers.end())
    found->second++, threads[threadIdx.x].unfenced.push_back(&found->second);
}

void end_reading() {
  for (int* count : threads[threadIdx.x].unfenced) --*count;
  threads[threadIdx.x].unfenced.clear();
}

const char* run_grid(Body kernel, void** values, int blocks, int count, int shared) {
  body = kernel, arguments = values;
  fault = nullptr, gridDim.x = blocks, blockDim.x = count;
  std::vector<Suspended> waiting;
  auto run = [&] {
    run_block(count);
    if (std::count(dynamic_shared + shared, dynamic_shared + shared + 1024, 0xff) < 1024)
      fault = "wrote past the end of shared memory";
    if (fault == TOO_SOON) waiting.emplace_back(count), fault = nullptr;
  };
  for (int i = 0; i < blocks && !fault; i++) {
    blockIdx.x = i;
    memset(dynamic_shared, 0xff, shared + 1024);  // NaN in every type
    start_block(count), run();
  }
  while (!waiting.empty() && !fault) {
    const u64 before = published_words;
    for (const Suspended& each : std::exchange(waiting, {}))
      if (!fault) each.restore(count), run();
    if (!fault && !waiting.empty() && published_words == before) fault = TOO_SOON;
  }
  return fault;
}

}  // namespace emulator
