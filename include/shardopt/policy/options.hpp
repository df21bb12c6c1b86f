#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include <shardopt/kernels/loss_scaler.hpp>
#include <shardopt/policy/offload.hpp>

namespace shardopt {

/// When gradients cross between ranks.
enum class Schedule : std::uint8_t {
  EveryPass,    ///< Each pass is reduced into the shard. All ranks run the same number of passes.
  OncePerStep,  ///< Stage 1 only. Passes add into a full fp32 buffer, so ranks may run different numbers of them.
};

/// How much the training loop holds at once. Going beyond it is correct, but takes extra buffers.
struct BufferOptions {
  std::size_t open_units = 2;      ///< units whose gradients are being written (stages 2 and 3)
  std::size_t leased_units = 2;    ///< units whose weights are leased (stage 3)
  std::size_t prefetch_units = 1;  ///< units gathered ahead of their use (stage 3)
  bool automatic_prefetch = true;  ///< whether `weights` fetches ahead, or only `prefetch` does
  std::size_t max_extra_bytes = std::numeric_limits<std::size_t>::max();  ///< 0 forbids extra buffers
};

/// `Group` holds the hyperparameters of the update rule.
template <class Group>
struct BasicOptions {
  std::vector<Group> groups = std::vector<Group>(1);  ///< indexed by `TensorSpec::group`
  std::optional<double> max_gradient_norm{};          ///< clips the global norm; unset means no clipping
  LossScaling loss_scaling{};                         ///< used only where the precision has fp16 in it
  std::uint32_t max_consecutive_skips = 50;           ///< one more is a StalledError
  Schedule schedule = Schedule::EveryPass;
  std::optional<std::size_t> bucket_elements{};  ///< the most that one collective moves; unset fits it to the model
  BufferOptions buffers{};
  OffloadOptions offload{};
  bool snapshot = false;            ///< keeps host memory for a copy of the state, which saving in the background needs
  std::uint32_t rounding_seed = 0;  ///< of the noise that rounds bf16 moments
};

struct PassOptions {
  double weight = 1;  ///< this pass's share of the divisor: its token count, if the loss is summed over tokens
  bool last = false;  ///< promises that no pass follows before the step, which lets work start early
};

struct StepOptions {
  std::optional<double> divisor{};  ///< replaces the sum of the passes' weights; the same on every rank
  /// Lets the next forward pass overlap the update and its gathers. The step then does not hold up its stream: each
  /// new lease waits for its own unit, so read weights only through a lease.
  bool overlap = false;
};

/// What a unit's gradient buffers hold when they are handed out.
enum class Contents : std::uint8_t {
  Zeros,        ///< for a backward pass that adds into them
  Unspecified,  ///< saves a pass over memory, for one that overwrites every tensor it asks for
};

/// The fp32 state of a tensor.
enum class Field : std::uint8_t { Master, Gradient, FirstMoment, SecondMoment };

}  // namespace shardopt
