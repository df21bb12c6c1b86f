#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <new>
#include <type_traits>

namespace shardopt {

/// A small function object that is stored in place, so that enqueueing work never allocates. It must not throw.
class Task {
 public:
  Task() = default;

  template <class Function>
  requires std::invocable<const Function&> &&(!std::same_as<Function, Task>)Task(const Function& function)
      : invoke_([](const std::byte* stored) { (*std::launder(reinterpret_cast<const Function*>(stored)))(); }) {
    static_assert(std::is_trivially_copyable_v<Function> && sizeof(Function) <= kCapacity,
                  "shardopt: a task may capture only a few pointers and numbers");
    new (storage_.data()) Function(function);
  }

  void operator()() const noexcept { invoke_(storage_.data()); }

 private:
  static constexpr std::size_t kCapacity = 176;

  alignas(std::max_align_t) std::array<std::byte, kCapacity> storage_{};
  void (*invoke_)(const std::byte*) = nullptr;
};

}  // namespace shardopt
