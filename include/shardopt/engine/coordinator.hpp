#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include <shardopt/engine/engine.hpp>
#include <shardopt/engine/parts.hpp>
#include <shardopt/engine/repetition_check.hpp>

namespace shardopt::detail {

/// Checks that calls come in an order that makes sense, and turns each into calls of the parts.
class Coordinator final : public Engine {
 public:
  /// Collective.
  static std::shared_ptr<Engine> create(const std::shared_ptr<Backend>& backend, const Model& model,
                                        Configuration configuration) {
    const auto size_of = [](Backend* group) { return group != nullptr ? static_cast<int>(group->size()) : 1; };
    const RankCounts ranks(size_of(backend.get()), size_of(backend->replicas()), size_of(backend->verdict()));
    configuration.place(ranks, backend->executor() != nullptr ? Processor::Cpu : Processor::Gpu);
    const Introductions introductions = Introductions::make(*backend, model, configuration);
    try {
      return std::make_shared<Coordinator>(backend, model, configuration, introductions);
    } catch (const MemoryError& error) {
      if (std::max({ranks.shards, ranks.replicas, ranks.verdict}) > 1) backend->abort(error.cause());
      throw;
    }
  }

  Coordinator(std::shared_ptr<Backend> backend, const Model& model, const Configuration& configuration,
              const Introductions& introductions)
      : parts_(std::move(backend), model, configuration, introductions) {}

  [[nodiscard]] const Model& model() const override { return parts_.model; }
  [[nodiscard]] const StoragePlan& plan() const override { return parts_.plan; }

  void initialize(const Initializer& fill, FillOn ranks, Stream stream) override {
    const Lock lock = parts_.lock_intact();
    parts_.replace_state("initialize", Parts::Scope::Weights, stream, [&] {
      if (ranks == FillOn::RankZero)
        return parts_.access.initialize_from_rank_zero(fill, parts_.verdict.spare_squares());
      RepetitionCheck repetitions;
      parts_.access.initialize([&](TensorId tensor, std::size_t first, std::span<float> values) {
        fill(tensor, first, values);
        repetitions.add_range(parts_.model, tensor, first, values);
      });
      repetitions.check_initializer(parts_.channel, parts_.model, fill);
    });
  }

  void lease(UnitId unit, Stream stream) override {
    const Lock lock = enter("weights");
    parts_.model.check_unit(unit);
    parts_.backend->check_stream(stream);
    parts_.gatherer.lease(unit, stream);
  }

  void release(UnitId unit, Stream stream) override {
    const Lock lock = parts_.lock();
    parts_.gatherer.release(unit, stream);
  }

  void prefetch(UnitId unit) override {
    const Lock lock = enter("prefetch");
    parts_.model.check_unit(unit);
    parts_.gatherer.prefetch(unit);
  }

  [[nodiscard]] ConstElements leased_weights(UnitId unit, TensorId tensor,
                                             std::optional<Format> format) const override {
    parts_.model.check_member(tensor, unit);
    const ConstElements weights = parts_.gatherer.weights(tensor);
    check_format(parts_.model[tensor], "weights are", weights.format, format.value_or(weights.format));
    return weights;
  }

  PassId begin_pass(const PassOptions& options, Stream stream) override {
    const Lock lock = enter("begin_backward");
    check_no_pass("begin_backward");
    parts_.backend->check_stream(stream);
    Setting{"a pass's weight", options.weight}.check<UsageError>();
    if (!parts_.reducer.takes_passes()) {
      throw UsageError({"begin_backward comes after the last pass of this step; call step or discard_step first"});
    }
    parts_.collector.stop_borrowing();
    parts_.reducer.begin_pass(options);
    parts_.collector.begin();
    denominator_.reset();
    return open_pass_ = PassId{++passes_begun_};
  }

  void open_gradients(PassId pass, UnitId unit, Contents contents, Stream stream) override {
    const Lock lock = enter(pass, "gradients");
    parts_.backend->check_stream(stream);
    parts_.collector.open(unit, contents, stream);
  }

  Elements claim_gradient(PassId pass, UnitId unit, TensorId tensor, std::optional<Format> format) override {
    const Lock lock = enter(pass, "gradients");
    parts_.model.check_member(tensor, unit);
    return parts_.collector.claim(tensor,
                                  format.value_or(parts_.plan.layout.formats_of(parts_.model[tensor]).gradient));
  }

  void push(PassId pass, TensorId tensor, ConstElements gradient, Stream stream) override {
    const Lock lock = enter(pass, "push");
    parts_.backend->check_stream(stream);
    parts_.collector.push(tensor, gradient, stream);
  }

  void done(PassId pass, UnitId unit) override {
    const Lock lock = enter(pass, "done");
    parts_.collector.done(unit);
  }

  void finish(PassId pass) override {
    const Lock lock = enter(pass, "finish");
    finish_open_pass();
  }

  PendingDecision step(const StepOptions& options, Stream stream) override {
    const Lock lock = enter("step");
    check_no_pass("step");
    parts_.check_weights_changeable("step", stream);
    check_divisor(options);

    parts_.reducer.complete();
    PendingDecision decision;
    const auto decide_and_update = [&] {
      decision = parts_.verdict.decide(parts_.reducer.window(), parts_.groups, options.divisor,
                                       kernels::Commit::Step);  // which changes the loss scale too
      parts_.updater.apply();
      start_new_window();
    };
    parts_.change_weights(stream, decide_and_update, options.overlap);
    parts_.verdict.collect_arrived();
    parts_.check_swap_files();
    parts_.verdict.raise_fault();
    return decision;
  }

  // Whatever a rank has already sent, the others must still receive. So the window is completed, then dropped.
  void discard_step() override {
    const Lock lock = enter("discard_step");
    if (open_pass_ != PassId::None) finish_open_pass();
    parts_.reducer.complete();
    // Or the scale would stay too high, and every later window would overflow and be discarded too.
    const bool lowers_loss_scale = has_overflowed_;
    if (lowers_loss_scale)
      parts_.verdict.wait_for(
          parts_.verdict.decide(parts_.reducer.window(), parts_.groups, {}, kernels::Commit::OnlySkip));
    start_new_window();
    parts_.channel.note(Channel::kDiscarded);
    if (lowers_loss_scale) parts_.verdict.raise_fault();
  }

  double gradient_norm(const StepOptions& options) override {
    const Lock lock = enter("gradient_norm");
    check_divisor(options);
    return measure("gradient_norm", Purpose::Norm, options).norm;
  }

  void read(const FieldRange& range, std::span<float> values) override {
    const Lock lock = enter("read");
    parts_.access.check(range);
    parts_.access.read(range, scale_of(range.field, "read"), values);
    parts_.check_swap_files();
  }

  void write(const FieldRange& range, std::span<const float> values, Stream stream) override {
    const Lock lock = enter("write");
    parts_.access.check(range);
    parts_.access.check_values(range, values);
    if (range.field == Field::Master) {
      parts_.check_weights_changeable("write", stream);
      parts_.change_weights(stream, [&] { parts_.access.write(range, 1, values); });
    } else {
      parts_.access.write(range, scale_of(range.field, "write"), values);
    }
    if (range.field == Field::Gradient) parts_.reducer.mark_edited(range.tensor);
    parts_.check_swap_files();
  }

  void set_group(GroupId group, const GroupSettings& values) override {
    const Lock lock = parts_.lock();
    parts_.groups.set(group, values);
  }

  void change_group(GroupId group, const AnyGroup& changes) override {
    const Lock lock = parts_.lock();
    parts_.groups.set(group, changes.apply_to(parts_.groups.get(group), parts_.groups.rule()));
  }

  GroupSettings group(GroupId group) override {
    const Lock lock = parts_.lock();
    return parts_.groups.get(group);
  }

  void wait_for(const PendingDecision& decision) override {
    const Lock lock = parts_.lock();
    parts_.verdict.wait_for(decision);
    parts_.verdict.raise_fault();
  }

  kernels::Ledger ledger() override {
    const Lock lock = parts_.lock();
    return parts_.verdict.latest().ledger;
  }

  const float* loss_scale_for(Stream stream) override {
    const Lock lock = enter("loss_scale_on_device");
    parts_.backend->check_stream(stream);
    parts_.weights.fence().hold(stream);  // which stands after the last step
    return &parts_.verdict.decision()->ledger.scaler.scale;
  }

  std::uint64_t steps_of(TensorId tensor) override {
    const Lock lock = parts_.lock();
    parts_.model.check(tensor);
    return parts_.verdict.fetch_records(tensor.index, 1)[0].steps;
  }

  Statistics statistics() override {
    const Lock lock = parts_.lock();
    return parts_.channel.statistics();
  }

  void set_model_buffers(std::vector<ModelBuffer> buffers) override {
    const Lock lock = parts_.lock();
    append_buffers(parts_.model, buffers);  // validates them now, and not only at the first save
    parts_.model_buffers = std::move(buffers);
  }

  void set_checkpoint_hooks(CheckpointHooks hooks) override {
    const Lock lock = parts_.lock();
    parts_.checkpoint_hooks = std::move(hooks);
  }

  bool broadcast_buffer_bytes(std::span<std::byte> bytes) override {
    const Lock lock = parts_.lock_intact();
    parts_.consensus.check_equal(bytes.size(), "the model's buffers have different sizes");
    parts_.consensus.broadcast_from_rank_zero(bytes);
    return parts_.consensus.rank() != 0;
  }

  Parts& parts() override { return parts_; }

 private:
  using Lock = Parts::Lock;

  static void check_divisor(const StepOptions& options) {
    Setting{"the divisor", options.divisor.value_or(1)}.check<UsageError>();
  }

  [[nodiscard]] Lock enter(std::string_view operation) {
    Lock lock = parts_.lock_intact();
    parts_.check_initialized(operation);
    return lock;
  }

  [[nodiscard]] Lock enter(PassId pass, std::string_view operation) {
    Lock lock = enter(operation);
    if (pass != open_pass_) throw UsageError({operation, " is called on a backward pass that has ended"});
    return lock;
  }

  void check_no_pass(std::string_view operation) const {
    if (open_pass_ == PassId::None) return;
    throw UsageError({operation, " is called during a backward pass; finish it, or drop it with discard_step"});
  }

  void finish_open_pass() {
    parts_.collector.finish();
    open_pass_ = PassId::None;
  }

  void start_new_window() {
    parts_.reducer.start_new_window();
    has_overflowed_ = false;
    denominator_.reset();
  }

  kernels::Decision measure(std::string_view operation, Purpose purpose, const StepOptions& options = {}) {
    check_no_pass(operation);
    parts_.reducer.complete();
    const kernels::Decision decision = parts_.verdict.measure(parts_.reducer.window(), purpose, options.divisor);
    // The parts of a model share the loss scale, so all of them must have heard.
    if (purpose == Purpose::Norm || parts_.backend->verdict() == nullptr)
      has_overflowed_ = decision.outcome == Outcome::NonFinite && parts_.plan.sharding.layout.formats.scales_loss();
    return decision;
  }

  // The shard holds the scaled sum of the gradients, and the user deals in their plain mean.
  double scale_of(Field field, std::string_view operation) {
    if (field != Field::Gradient) return 1;
    if (denominator_) return *denominator_;
    check_no_pass(operation);
    parts_.collector.stop_borrowing();
    const double denominator = measure(operation, Purpose::StateAccess).denominator;
    if (denominator > 0) return denominator_.emplace(denominator);
    parts_.reducer.reopen();
    throw UsageError({operation, " finds no gradient: no backward pass with any weight has run since the last step"});
  }

  Parts parts_;
  std::optional<double> denominator_;  // kept until the next pass, so that editing every tensor stays linear
  bool has_overflowed_ = false;        // in this window, as far as it has been measured
  PassId open_pass_ = PassId::None;
  std::uint64_t passes_begun_ = 0;
};

}  // namespace shardopt::detail
