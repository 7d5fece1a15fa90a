// Brings in the first group's pages that live in the overflow file, a layer ahead of attention.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/attention/table.h"
#include "step.h"

namespace kvtide {

// It only advises the system, on a thread of its own. Attention never waits for it: a page that is late is a fault.
class Fetcher {
 public:
  // Blocks from `first_block` on are in the file. `windows` has one for each layer.
  Fetcher(const Pool& pool, size_t layer_bytes, int first_block, std::vector<int> windows)
      : pool_(pool.data),
        block_bytes_(pool.block_bytes),
        layer_bytes_(layer_bytes),
        first_block_(first_block),
        windows_(std::move(windows)) {}

  ~Fetcher() {
    change([&] { is_stopping_ = true; });
    thread_.join();
  }

  // `is_read(sequence, block, age)` is whether some layer is sure to read the block.
  void start(const Step& step, const auto& is_read) {
    std::vector<Read> reads;
    const int32_t* table = step.rows[0].block_tables.data();
    for (size_t sequence = 0; sequence < step.token_counts.size(); ++sequence) {
      const int rows = step.rows[0].row_counts[sequence], old_rows = rows - step.token_counts[sequence];
      for (int end = kPageRows; end - kPageRows < rows; end += kPageRows, ++table) {
        const Read read{*table, old_rows - end + 1};
        if (read.block < first_block_ || end - kPageRows >= old_rows) continue;
        if (is_read(int(sequence), read.block, read.age)) reads.push_back(read);
      }
    }
    is_wanted_ = !reads.empty();
    if (is_wanted_) change([&] { given_ = std::move(reads), ++steps_, reached_ = -1; });
  }

  // This layer's attention begins.
  void reach(int layer) {
    if (is_wanted_) change([&] { reached_ = layer; });
  }

 private:
  struct Read {
    int block;
    int age;  // of its last row, to the sequence's first new token
    auto operator<=>(const Read&) const = default;
  };

  void change(const auto& edit) {
    {
      const std::lock_guard lock(mutex_);
      edit();
    }
    changed_.notify_one();
  }

  void serve() {
    std::unique_lock lock(mutex_);
    const int layers = int(windows_.size());
    for (int next = layers;;) {
      changed_.wait(lock, [&] { return is_stopping_ || !given_.empty() || (next < layers && next <= reached_ + 1); });
      if (is_stopping_) return;
      if (given_.empty()) {
        const int layer = std::max(next, reached_);
        lock.unlock();
        fetch(layer);
        lock.lock();
        next = layer + 1;
        continue;
      }
      reads_ = std::exchange(given_, {});
      const uint64_t step = steps_;
      lock.unlock();
      std::ranges::sort(reads_);
      reads_.erase(std::ranges::unique(reads_, {}, &Read::block).begin(), reads_.end());
      // Advice costs a call for each block and layer, so it is spared while the page cache has the whole context.
      const bool is_needless = is_resident();
      lock.lock();
      next = is_needless ? layers : 0;
      if (is_needless && step == steps_) is_wanted_ = false;
    }
  }

  bool is_resident() const {
    constexpr size_t kMostPages = 4096;
    const size_t group_bytes = windows_.size() * layer_bytes_;
    const bool are_adjacent = group_bytes == block_bytes_;  // otherwise a block's end is never written
    std::vector<unsigned char> flags(kMostPages);
    for (size_t first = 0, end = 1; first < reads_.size(); first = end++) {
      while (are_adjacent && end < reads_.size() && reads_[end].block == reads_[end - 1].block + 1) ++end;
      uint8_t* stop = pool_ + reads_[end - 1].block * block_bytes_ + group_bytes;
      for (uint8_t* at = page_of(pool_ + reads_[first].block * block_bytes_); at < stop; at += kMostPages * page_) {
        const size_t pages = std::min(kMostPages, (stop - at + page_ - 1) / page_);
        if (!read_residency(at, pages * page_, flags.data())) return false;
        if (!std::all_of(flags.data(), flags.data() + pages, [](unsigned char flag) { return flag & 1; })) return false;
      }
    }
    return true;
  }

  static bool read_residency([[maybe_unused]] uint8_t* start, [[maybe_unused]] size_t bytes,
                             [[maybe_unused]] unsigned char* flags) {
#ifdef __linux__
    return mincore(start, bytes, flags) == 0;
#else
    return false;
#endif
  }

  void fetch(int layer) const {
    constexpr size_t kMostBytes = 128 << 10;  // Linux cuts longer advice down to the disk's readahead
    for (const Read& read : reads_) {
      if (read.age >= windows_[layer]) continue;
      uint8_t* start = pool_ + read.block * block_bytes_ + layer * layer_bytes_;
      for (uint8_t *at = page_of(start), *stop = start + layer_bytes_; at < stop; at += kMostBytes) {
        madvise(at, std::min<size_t>(kMostBytes, stop - at), MADV_WILLNEED);
      }
    }
  }

  uint8_t* page_of(uint8_t* address) const { return address - reinterpret_cast<uintptr_t>(address) % page_; }

  uint8_t* const pool_;
  const size_t block_bytes_, layer_bytes_, page_ = sysconf(_SC_PAGESIZE);
  const int first_block_;
  const std::vector<int> windows_;
  std::vector<Read> reads_;  // the thread's own
  std::atomic<bool> is_wanted_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Read> given_;
  uint64_t steps_ = 0;
  int reached_ = -1;
  bool is_stopping_ = false;
  std::thread thread_{[this] { serve(); }};
};

}  // namespace kvtide
