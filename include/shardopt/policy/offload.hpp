#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardopt {

enum class Offload : std::uint8_t { None, Cpu, Nvme };

constexpr std::string_view name_of(Offload offload) {
  if (offload == Offload::None) return "none";
  return offload == Offload::Cpu ? "cpu" : "nvme";
}

/// All state lives in the memory of the communicator's device, which also updates it.
struct NoOffload {
  static constexpr Offload kOffload = Offload::None;
};

/// Masters, moments and the gradient shard live in host memory. On the host device that changes nothing.
struct CpuOffload {
  static constexpr Offload kOffload = Offload::Cpu;
};

/// Masters and moments live in a file, and the gradient shard in host memory.
struct NvmeOffload {
  static constexpr Offload kOffload = Offload::Nvme;
};

template <class Policy>
concept OffloadPolicy = std::same_as<decltype(Policy::kOffload), const Offload>;

/// A GPU is any device whose memory is not the host's.
enum class Processor : std::uint8_t { Cpu, Gpu };

/// Unused under NoOffload.
struct OffloadOptions {
  Processor update_on = Processor::Cpu;  ///< Gpu streams the state through the device, and needs CpuOffload
  bool weights = false;                  ///< at stage 3, keeps the weight shards on the host too
  bool pin_memory = true;                ///< without it, copies block the host and overlap nothing
  std::size_t buffers = 4;               ///< buckets on their way at once
  std::optional<int> threads{};          ///< of the update beside a GPU; unset shares the affinity mask among its ranks
  std::string directory{};  ///< for NvmeOffload's file; it has no default, as only the user knows which disk is fit
};

}  // namespace shardopt
