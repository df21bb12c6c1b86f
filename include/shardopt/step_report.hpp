#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include <shardopt/engine/engine.hpp>

namespace shardopt {

/// What became of a step, the same on every rank. The accessors wait for the device's verdict. A report can be kept
/// for any time, even beyond its optimizer.
class StepReport {
 public:
  StepReport(std::weak_ptr<detail::Engine> engine, detail::PendingDecision decision)
      : engine_(std::move(engine)), decision_(std::move(decision)) {}

  [[nodiscard]] bool applied() const { return outcome() == Outcome::Applied; }
  [[nodiscard]] Outcome outcome() const { return decision().outcome; }
  /// Of the mean gradient, before clipping. Infinite if a gradient was not finite.
  [[nodiscard]] double gradient_norm() const { return decision().norm; }
  /// The scale that this step's gradients carried.
  [[nodiscard]] float loss_scale() const { return decision().loss_scale; }
  /// The number of steps applied, up to and including this one.
  [[nodiscard]] std::uint64_t steps() const { return decision().ledger.steps; }

 private:
  [[nodiscard]] const kernels::Decision& decision() const {
    if (const auto engine = engine_.lock()) engine->wait_for(decision_);
    if (!decision_->has_value()) throw CommunicationError({"the communicator failed before this step was decided"});
    return **decision_;
  }

  std::weak_ptr<detail::Engine> engine_;
  detail::PendingDecision decision_;
};

}  // namespace shardopt
