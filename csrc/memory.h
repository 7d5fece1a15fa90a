// Zeroed memory on huge pages where the system has them: streaming weights through small pages misses the TLB.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>

namespace kvtide {

class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  ~Buffer() { release(); }

  // Room for `count` values and a vector more. Growing discards the contents.
  template <class Value>
  Value* reserve(size_t count) {
    return reinterpret_cast<Value*>(reserve_bytes(count * sizeof(Value)));
  }

 private:
  uint8_t* reserve_bytes(size_t bytes);
  void release();

  uint8_t *mapping_ = nullptr, *data_ = nullptr;
  size_t capacity_ = 0;
};

// Hands out consecutive pieces that live as long as it does.
class Arena {
 public:
  uint8_t* allocate(size_t bytes);
  size_t bytes() const { return total_; }

 private:
  std::deque<Buffer> chunks_;
  uint8_t* next_ = nullptr;
  size_t left_ = 0, total_ = 0;
};

}  // namespace kvtide
