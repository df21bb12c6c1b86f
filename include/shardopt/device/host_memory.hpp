#pragma once

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <new>

#include <sys/mman.h>
#include <unistd.h>

#include <shardopt/core/sizes.hpp>

namespace shardopt::detail {

/// Asks for huge pages, without which a pass over the state misses the TLB every 4 KiB. A refusal does no harm.
inline void prefer_huge_pages(void* memory, std::size_t bytes) { madvise(memory, bytes, MADV_HUGEPAGE); }

/// The host device's allocator, unless the user gives one.
class HugePageResource final : public std::pmr::memory_resource {
  static constexpr std::size_t kHugePage = std::size_t{1} << 21;

  // Large pieces are mapped afresh: what the heap hands out again already has small pages, and keeps them.
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    if (bytes < kHugePage) return ::operator new (bytes, std::align_val_t{kAlignment});
    const std::size_t length = mapped_length(bytes);
    void* const wider = mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wider == MAP_FAILED) throw std::bad_alloc();
    const std::size_t before = -reinterpret_cast<std::uintptr_t>(wider) % kHugePage;
    std::byte* const memory = static_cast<std::byte*>(wider) + before;
    if (before > 0) munmap(wider, before);
    munmap(memory + length, kHugePage - before);
    prefer_huge_pages(memory, length);
    return memory;
  }

  void do_deallocate(void* memory, std::size_t bytes, std::size_t /*alignment*/) override {
    if (bytes < kHugePage) return ::operator delete (memory, std::align_val_t{kAlignment});
    munmap(memory, mapped_length(bytes));
  }

  static std::size_t mapped_length(std::size_t bytes) {
    return round_up(bytes, static_cast<std::size_t>(getpagesize()));
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

}  // namespace shardopt::detail
