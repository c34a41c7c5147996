// A block's threads, as fibers. Each warp runs as far as it can before the next one starts, which
// is the schedule most likely to expose a missing barrier.
#include <sanitizer/asan_interface.h>

#include <array>
#include <exception>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "card.h"

// Pushes the callee-saved registers of x86-64, swaps stacks and pops the other fiber's. swapcontext
// would make a system call each time.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace host {
namespace {

constexpr unsigned kWarp = 32;
// An odd number of cache lines, or every stack's top would share one cache set.
constexpr size_t kStackWords = (64 * 1024 + 64) / sizeof(void*);

enum class State { Ready, AtShuffle, AtBarrier, Done };

struct Fiber {
  std::unique_ptr<void*[]> stack{new void*[kStackWords]};
  void* resume = nullptr;
  State state = State::Done;
  uint32_t offered = 0, received = 0;
  int distance = 0;
};

std::vector<Fiber> fibers;
Fiber* running = nullptr;
void* scheduler = nullptr;
const std::function<void()>* current_kernel = nullptr;
std::exception_ptr failure;

#ifdef __SANITIZE_ADDRESS__
const void* scheduler_stack = nullptr;
size_t scheduler_stack_size = 0;
void leaving_for(const Fiber* to) {
  __sanitizer_start_switch_fiber(
      nullptr, to != nullptr ? to->stack.get() : scheduler_stack,
      to != nullptr ? kStackWords * sizeof(void*) : scheduler_stack_size);
}
void arrived(bool in_fiber) {
  __sanitizer_finish_switch_fiber(nullptr, in_fiber ? &scheduler_stack : nullptr,
                                  in_fiber ? &scheduler_stack_size : nullptr);
}
#else
void leaving_for(const Fiber* /*to*/) {}
void arrived(bool /*in_fiber*/) {}
#endif

void wait_as(State state) {
  running->state = state;
  leaving_for(nullptr);
  switch_stack(&running->resume, scheduler);
  arrived(true);
}

// A fiber serves one thread after another, and never returns.
void fiber_main() {
  arrived(true);
  while (true) {
    try {
      (*current_kernel)();
    } catch (...) {
      failure = std::current_exception();
    }
    wait_as(State::Done);
  }
}

void start(Fiber& fiber) {
  // A fiber that a failure left inside a kernel starts afresh.
  if (fiber.resume == nullptr || fiber.state != State::Done) {
    ASAN_UNPOISON_MEMORY_REGION(fiber.stack.get(), kStackWords * sizeof(void*));
    void** top = fiber.stack.get() + kStackWords;
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(fiber_main);
    fiber.resume = static_cast<void*>(top - 8);
  }
  fiber.state = State::Ready;
}

unsigned in_order(unsigned i, unsigned count) { return card.reversed != 0 ? count - 1 - i : i; }

// Returns whether any lane waits at a barrier.
bool run_warp(unsigned first) {
  while (true) {
    std::array<unsigned, 4> tally{};
    for (unsigned i = 0; i < kWarp; ++i) {
      thread_index = {first + in_order(i, kWarp), 0, 0};
      running = &fibers[thread_index.x];
      if (running->state != State::Done) {
        leaving_for(running);
        switch_stack(&scheduler, running->resume);
        arrived(false);
      }
      if (failure) std::rethrow_exception(std::exchange(failure, nullptr));
      ++tally[static_cast<size_t>(running->state)];
    }
    const unsigned shuffling = tally[static_cast<size_t>(State::AtShuffle)];
    if (shuffling == 0) return tally[static_cast<size_t>(State::AtBarrier)] > 0;
    if (shuffling != kWarp) throw std::logic_error("only part of a warp reached a shuffle");
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      Fiber& fiber = fibers[first + lane];
      fiber.received = fibers[first + (lane ^ fiber.distance)].offered;
    }
  }
}

}  // namespace

void run_block(unsigned threads, const std::function<void()>& kernel) {
  if (fibers.size() < threads) fibers.resize(threads);
  current_kernel = &kernel;
  for (unsigned i = 0; i < threads; ++i) start(fibers[i]);
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (unsigned i = 0; i < threads / kWarp; ++i) {
      waiting = run_warp(in_order(i, threads / kWarp) * kWarp) || waiting;
    }
    for (unsigned i = 0; waiting && i < threads; ++i) {
      if (fibers[i].state == State::Done)
        throw std::logic_error("only part of a block reached a barrier");
    }
  }
}

void barrier() { wait_as(State::AtBarrier); }

uint32_t shuffle_xor(uint32_t value, int distance) {
  running->offered = value;
  running->distance = distance;
  wait_as(State::AtShuffle);
  return running->received;
}

}  // namespace host
