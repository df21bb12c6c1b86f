#pragma once

#include <cstddef>
#include <new>
#include <string_view>

#include <shardopt/core/errors.hpp>
#include <shardopt/engine/backend.hpp>

namespace shardopt::detail {

/// An event that guards some memory: each user of the memory waits for the fence first and moves it afterwards.
/// Declare it after that memory, since its destructor waits for the last user.
class Fence {
 public:
  explicit Fence(Backend& backend) : backend_(backend), event_(backend.create_event()) {}
  Fence(const Fence&) = delete;
  Fence& operator=(const Fence&) = delete;

  ~Fence() {
    try {
      wait_on_host();
    } catch (...) {
      while_tearing_down([&] { backend_.synchronize(event_); });  // the communicator has given up, so this ends soon
    }
    while_tearing_down([&] { backend_.destroy(event_); });
  }

  /// Later work on `stream` starts after the fence.
  void hold(Stream stream) const { backend_.wait(stream, event_); }
  /// The fence now stands after the work so far on `stream`, which must already be held by it.
  void move_to(Stream stream) const { backend_.record(event_, stream); }
  /// The fence now stands after the work so far on `stream` too.
  void extend_to(Stream stream) const {
    hold(stream);
    move_to(stream);
  }

  [[nodiscard]] bool is_passed() const { return backend_.is_done(event_); }
  void wait_on_host() const { backend_.wait(event_); }

 private:
  Backend& backend_;
  Event event_;
};

/// An allocation, freed once the communicator's stream is done with it.
class Buffer {
 public:
  Buffer(Backend& backend, std::size_t bytes, Placing placing, std::string_view purpose)
      : backend_(backend), bytes_(bytes), placing_(placing) {
    try {
      if (bytes > 0) data_ = static_cast<std::byte*>(backend.allocate(bytes, placing));
    } catch (const std::bad_alloc&) {
      throw MemoryError({"rank ", backend.rank(), " cannot allocate ", bytes,
                         placing == Placing::Pinned ? " bytes of pinned memory for " : " bytes for ", purpose});
    }
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  ~Buffer() {
    if (data_ == nullptr) return;
    while_tearing_down([&] { Fence(backend_).move_to(backend_.stream()); });
    while_tearing_down([&] { backend_.deallocate(data_, bytes_, placing_); });
  }

  template <class T = std::byte>
  [[nodiscard]] T* at(std::size_t byte_offset = 0) const {
    return reinterpret_cast<T*>(data_ + byte_offset);
  }

  void zero() const {
    if (bytes_ > 0) backend_.zero(data_, bytes_, backend_.stream());
  }

 private:
  Backend& backend_;
  std::byte* data_ = nullptr;
  std::size_t bytes_;
  Placing placing_;
};

}  // namespace shardopt::detail
