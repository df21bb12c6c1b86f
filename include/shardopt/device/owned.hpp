#pragma once

#include <cstddef>

#include <shardopt/core/errors.hpp>
#include <shardopt/device/device.hpp>

namespace shardopt::detail {

/// A stream or an event that is destroyed with its owner.
template <class Handle, class D>
class Owned {
 public:
  Owned(D& device, Handle handle) : device_(device), handle_(handle) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    while_tearing_down([&] { device_.destroy(handle_); });
  }

  operator Handle() const { return handle_; }

 private:
  D& device_;
  Handle handle_;
};

/// An allocation that is freed with its owner, which must wait for the work on it first.
template <class D>
class OwnedMemory {
 public:
  OwnedMemory(D& device, std::size_t bytes, Memory kind)
      : device_(device), data_(static_cast<std::byte*>(device.allocate(bytes, kind))), bytes_(bytes), kind_(kind) {}
  OwnedMemory(const OwnedMemory&) = delete;
  OwnedMemory& operator=(const OwnedMemory&) = delete;
  ~OwnedMemory() {
    while_tearing_down([&] { device_.deallocate(data_, bytes_, kind_); });
  }

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  D& device_;
  std::byte* data_;
  std::size_t bytes_;
  Memory kind_;
};

}  // namespace shardopt::detail
