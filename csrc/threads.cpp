#include "threads.h"

#include <chrono>

#include "require.h"

namespace kvtide {
namespace {

constexpr auto kLongestSpin = std::chrono::milliseconds(2);

// Spins until `is_over`, or gives up after a while. Now and then it offers its core to whoever else wants it.
template <class Condition>
bool spin_until(const Condition& is_over) {
  const auto start = std::chrono::steady_clock::now();
  do {
    for (int turn = 0; turn < 512; ++turn) {
      if (is_over()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() - start < kLongestSpin);
  return false;
}

size_t checked_size(int size) {
  require(size >= 1 && size <= 1024, "threads must be from 1 to 1024");
  return size;
}

}  // namespace

ThreadPool::ThreadPool(int size) : shares_(checked_size(size)) {
  try {
    for (int thread = 1; thread < size; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  if (is_forked()) {
    new std::vector(std::move(workers_));  // leaked: they can be neither joined nor destroyed
    return;
  }
  stopping_ = true;
  ++stage_;
  stage_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int count, Job job) {
  job_ = job;
  resting_.store(false, std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
  for (uint64_t thread = 0, threads = size(); thread < threads; ++thread) {
    const uint64_t first = count * thread / threads, end = count * (thread + 1) / threads;
    shares_[thread].range.store(end << 32 | first, std::memory_order_release);
  }
  ++stage_;
  stage_.notify_all();
  work(0);
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void ThreadPool::work(int thread) {
  const auto has_task = [](uint64_t range) { return uint32_t(range) < range >> 32; };
  for (int offset = 0; offset < size(); ++offset) {
    int finished = 0;
    std::atomic<uint64_t>& range = shares_[(thread + offset) % size()].range;
    while (has_task(range.load(std::memory_order_relaxed))) {
      const uint64_t claimed = range.fetch_add(1, std::memory_order_acquire);
      if (!has_task(claimed)) break;
      // Read only after a claim: the stage cannot end, nor the job change, until this task is counted.
      job_.call(job_.task, int(uint32_t(claimed)), thread);
      ++finished;
    }
    if (finished && unfinished_.fetch_sub(finished, std::memory_order_release) == finished) return;
    if (!finished && unfinished_.load(std::memory_order_relaxed) == 0) return;
  }
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = stage_; !stopping_; seen = stage_) {
    work(thread);
    spin_until(
        [&] { return stage_.load(std::memory_order_relaxed) != seen || resting_.load(std::memory_order_relaxed); });
    stage_.wait(seen);
  }
}

}  // namespace kvtide
