#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <shardopt/backward_pass.hpp>
#include <shardopt/engine/engine.hpp>
#include <shardopt/step_report.hpp>
#include <shardopt/weight_lease.hpp>

namespace shardopt {

namespace detail {

/// For the layers above the facade.
struct EngineAccess {
  template <class Optimizer>
  static const std::shared_ptr<Engine>& of(Optimizer& optimizer) {
    return optimizer.shared_engine();
  }
};

}  // namespace detail

/// The calls of PartitionedOptimizer and AnyOptimizer.
///
/// Calls marked "collective" must be made by all ranks, in the same order. `stream` is the stream of the user's own
/// work, which the call is ordered with; on the host, leave it out.
template <ElementOrAny WeightType, ElementOrAny GradientType>
class BasicOptimizer {
 public:
  using Weight = WeightType;
  using Gradient = GradientType;

  /// Collective. Sets all weights and masters, asking each rank only for the ranges that it owns.
  void initialize(const Initializer& fill, Stream stream = {}) {
    engine().initialize(fill, detail::FillOn::Owners, stream);
  }

  /// Collective. The same, but only rank 0 is asked, for all ranges, and it sends them to their owners.
  void initialize_from_rank_zero(const Initializer& fill, Stream stream = {}) {
    engine().initialize(fill, detail::FillOn::RankZero, stream);
  }

  /// Collective at stage 3, where it gathers the unit. At stages 1 and 2 the addresses never change.
  WeightLease<Weight> weights(UnitId unit, Stream stream = {}) { return {shared_engine(), unit, stream}; }

  /// Collective at stage 3, where it starts to gather a unit that will be leased soon.
  void prefetch(UnitId unit) { engine().prefetch(unit); }

  BackwardPass<Gradient> begin_backward(const PassOptions& options = {}, Stream stream = {}) {
    return {shared_engine(), options, stream};
  }

  /// Collective. Applies the passes since the last step, or skips them; either way the next pass starts afresh.
  StepReport step(const StepOptions& options = {}, Stream stream = {}) {
    return {engine_, engine().step(options, stream)};
  }

  /// Collective. Drops the passes since the last step, an unfinished one included. If `gradient_norm` has found that
  /// they overflow fp16, it counts as a skipped step, which lowers the loss scale.
  void discard_step() { engine().discard_step(); }

  /// Changes the settings that `changes` names, and keeps the others. It takes effect at the next step, by which all
  /// ranks must have made the same change.
  void set_group(GroupId id, const AnyGroup& changes) { engine().change_group(id, changes); }

  /// Collective, and waits. The norm that a step with these options would report now.
  [[nodiscard]] double gradient_norm(const StepOptions& options = {}) { return engine().gradient_norm(options); }

  /// Collective, and waits. Gives every rank the elements from `first` on. The gradient is the unscaled mean.
  void read(TensorKey tensor, Field field, std::size_t first, std::span<float> values) {
    engine().read({tensor.in(model()), field, first, values.size()}, values);
  }

  [[nodiscard]] std::vector<float> read(TensorKey tensor, Field field) {
    std::vector<float> values(model().elements(tensor.in(model())));
    read(tensor, field, 0, values);
    return values;
  }

  /// Collective, and waits. Each element takes its owner's value. Writing masters sets the weights too.
  void write(TensorKey tensor, Field field, std::size_t first, std::span<const float> values, Stream stream = {}) {
    engine().write({tensor.in(model()), field, first, values.size()}, values, stream);
  }

  void write(TensorKey tensor, Field field, std::span<const float> values, Stream stream = {}) {
    model().check_elements(tensor.in(model()), values.size());
    write(tensor, field, 0, values, stream);
  }

  /// Declares the buffers that saves and loads cover, in place of any earlier ones. All ranks declare the same names,
  /// shapes and dtypes. Only those calls access the buffers' memory, and only until they return.
  void set_model_buffers(std::vector<ModelBuffer> buffers) { engine().set_model_buffers(std::move(buffers)); }

  // These three wait for the latest verdict.
  [[nodiscard]] std::uint64_t steps() const { return engine().ledger().steps; }
  [[nodiscard]] std::uint64_t steps(TensorKey tensor) const { return engine().steps_of(tensor.in(model())); }
  [[nodiscard]] float loss_scale() const { return engine().ledger().scaler.scale; }

  [[nodiscard]] const Model& model() const { return engine().model(); }
  [[nodiscard]] Processor processor() const { return engine().plan().sharding.device; }
  [[nodiscard]] const Layout& layout() const { return engine().plan().layout; }
  [[nodiscard]] MemoryPlan memory_plan() const { return engine().plan().summary(); }
  [[nodiscard]] Statistics statistics() const { return engine().statistics(); }

 protected:
  explicit BasicOptimizer(std::shared_ptr<detail::Engine> engine) : engine_(std::move(engine)) {}
  BasicOptimizer(BasicOptimizer&&) noexcept = default;
  BasicOptimizer& operator=(BasicOptimizer&&) noexcept = default;
  ~BasicOptimizer() = default;

  [[nodiscard]] detail::Engine& engine() const { return *shared_engine(); }

 private:
  friend struct detail::EngineAccess;

  [[nodiscard]] const std::shared_ptr<detail::Engine>& shared_engine() const {
    if (engine_ == nullptr) throw UsageError({"this optimizer has been moved from"});
    return engine_;
  }

  std::shared_ptr<detail::Engine> engine_;
};

}  // namespace shardopt
