#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <string_view>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <shardopt/core/text.hpp>
#include <shardopt/device/host_memory.hpp>

namespace shardopt::detail {

struct Unmap {
  std::size_t bytes = 0;
  void operator()(std::byte* memory) const { munmap(memory, bytes); }
};

/// Null where the mapping failed.
using Mapping = std::unique_ptr<std::byte, Unmap>;

/// Memory that other processes of the same user on this machine can map.
///
/// It is an anonymous file rather than an MPI window. So it does not count against /dev/shm, which containers keep
/// small; it leaves nothing behind after a kill; freeing it is not collective; and it outlives a failed owner for as
/// long as a peer still reads it.
class SharedSegment {
 public:
  /// How another process finds the segment while this object lives.
  struct Address {
    std::int64_t process = 0;
    std::int64_t descriptor = -1;
    std::uint64_t cookie = 0;
    std::uint64_t bytes = 0;
  };

  explicit SharedSegment(std::size_t bytes) : address_{.process = getpid(), .bytes = bytes} {
    std::random_device entropy;
    address_.cookie = std::uint64_t{entropy()} << 32 | entropy();
    address_.descriptor = memfd_create(name_of(address_).c_str(), MFD_CLOEXEC);
  }
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;
  ~SharedSegment() {
    if (address_.descriptor >= 0) close(static_cast<int>(address_.descriptor));
  }

  [[nodiscard]] const Address& address() const { return address_; }

  [[nodiscard]] Mapping map_for_writing() const {
    const int descriptor = static_cast<int>(address_.descriptor);
    if (ftruncate(descriptor, static_cast<off_t>(address_.bytes)) != 0) return {};
    return map(descriptor, address_.bytes, PROT_READ | PROT_WRITE);
  }

  static Mapping map_for_reading(const Address& address) {
    // On another machine or in another container the same numbers mean another file, so check the name first.
    const std::string path = join({"/proc/", address.process, "/fd/", address.descriptor});
    std::array<char, 128> target{};
    if (readlink(path.c_str(), target.data(), target.size() - 1) < 0 ||
        std::string_view(target.data()).find(name_of(address)) == std::string_view::npos) {
      return {};
    }
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return {};
    Mapping mapping = map(descriptor, address.bytes, PROT_READ);
    close(descriptor);
    return mapping;
  }

 private:
  static std::string name_of(const Address& address) { return join({"shardopt-", address.cookie}); }

  static Mapping map(int descriptor, std::size_t bytes, int protection) {
    void* memory = mmap(nullptr, bytes, protection, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED) return {};
    prefer_huge_pages(memory, bytes);
    return {static_cast<std::byte*>(memory), Unmap{bytes}};
  }

  Address address_;
};

}  // namespace shardopt::detail
