// A pool for the hundreds of short parallel stages in a step.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace kvtide {

// Each thread takes a contiguous share of a stage's tasks, then helps with the others' shares. A stage ends when its
// tasks are done, not when all threads have arrived, so a thread that sleeps or has lost its core delays only
// the task that it is in.
class ThreadPool {
 public:
  explicit ThreadPool(int size);
  ~ThreadPool();

  // In the child of a fork, where the workers do not exist.
  bool is_forked() const { return getpid() != process_; }
  int size() const { return int(shares_.size()); }

  // Calls task(index, thread) for each index below `count`. The caller is thread 0. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task, bool in_parallel = true) {
    if (in_parallel && count > 1 && size() > 1) {
      const auto call = [](const void* task, int index, int thread) {
        (*static_cast<const Task*>(task))(index, thread);
      };
      dispatch(count, {call, &task});
    } else {
      for (int index = 0; index < count; ++index) task(index, 0);
    }
  }

  // Between stages the workers spin. This sends them to sleep, which leaves their cores to the server.
  void rest() { resting_.store(true, std::memory_order_relaxed); }

 private:
  struct Job {
    void (*call)(const void* task, int index, int thread);
    const void* task;
  };
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // the end in the high half, the next task in the low half
  };

  void dispatch(int count, Job job);
  void work(int thread);
  void serve(int thread);
  void stop();

  const pid_t process_ = getpid();
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint32_t> stage_{0};
  std::atomic<bool> resting_{true}, stopping_{false};
  Job job_{};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace kvtide
