#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <shardopt/device/device.hpp>
#include <shardopt/engine/statistics.hpp>
#include <shardopt/kernels/rules/rule.hpp>
#include <shardopt/model_buffer.hpp>
#include <shardopt/partition/storage_plan.hpp>
#include <shardopt/policy/any_group.hpp>

namespace shardopt {

/// Fills `values` with a tensor's elements from `first` on. They start as zeros.
using Initializer = std::function<void(TensorId tensor, std::size_t first, std::span<float> values)>;

namespace detail {

class Parts;

/// Numbers a backward pass, so that the handle of one that has ended is recognised.
enum class PassId : std::uint64_t { None };

/// The ranks on which an Initializer is called.
enum class FillOn : std::uint8_t { Owners, RankZero };

/// Empty until the device's decision has reached the host.
using PendingDecision = std::shared_ptr<std::optional<kernels::Decision>>;

/// A range of one tensor's state.
struct FieldRange {
  TensorId tensor;
  Field field;
  std::size_t first;
  std::size_t count;
};

/// What the facade and its handles call; they say what each call means. Coordinator is the one implementation. It lies
/// behind this interface so that only a file that constructs an optimizer has to compile it.
class Engine {
 public:
  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;

  [[nodiscard]] virtual const Model& model() const = 0;
  [[nodiscard]] virtual const StoragePlan& plan() const = 0;
  virtual void initialize(const Initializer& fill, FillOn ranks, Stream stream) = 0;

  virtual void lease(UnitId unit, Stream stream) = 0;
  virtual void release(UnitId unit, Stream stream) = 0;
  virtual void prefetch(UnitId unit) = 0;
  [[nodiscard]] virtual ConstElements leased_weights(UnitId unit, TensorId tensor,
                                                     std::optional<Format> format) const = 0;

  virtual PassId begin_pass(const PassOptions& options, Stream stream) = 0;
  virtual void open_gradients(PassId pass, UnitId unit, Contents contents, Stream stream) = 0;
  virtual Elements claim_gradient(PassId pass, UnitId unit, TensorId tensor, std::optional<Format> format) = 0;
  virtual void push(PassId pass, TensorId tensor, ConstElements gradient, Stream stream) = 0;
  virtual void done(PassId pass, UnitId unit) = 0;
  virtual void finish(PassId pass) = 0;

  virtual PendingDecision step(const StepOptions& options, Stream stream) = 0;
  virtual void discard_step() = 0;
  virtual double gradient_norm(const StepOptions& options) = 0;
  virtual void wait_for(const PendingDecision& decision) = 0;

  virtual void read(const FieldRange& range, std::span<float> values) = 0;
  virtual void write(const FieldRange& range, std::span<const float> values, Stream stream) = 0;
  virtual void set_group(GroupId group, const GroupSettings& values) = 0;
  virtual void change_group(GroupId group, const AnyGroup& changes) = 0;
  virtual GroupSettings group(GroupId group) = 0;
  virtual kernels::Ledger ledger() = 0;
  virtual const float* loss_scale_for(Stream stream) = 0;
  virtual std::uint64_t steps_of(TensorId tensor) = 0;
  virtual Statistics statistics() = 0;

  virtual void set_model_buffers(std::vector<ModelBuffer> buffers) = 0;
  virtual void set_checkpoint_hooks(CheckpointHooks hooks) = 0;
  /// Collective. Replaces `bytes` with rank 0's, and returns whether this is another rank.
  virtual bool broadcast_buffer_bytes(std::span<std::byte> bytes) = 0;

  /// For saving and loading.
  virtual Parts& parts() = 0;
};

}  // namespace detail
}  // namespace shardopt
