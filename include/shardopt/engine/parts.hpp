#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <shardopt/engine/consensus.hpp>
#include <shardopt/engine/gradient_collector.hpp>
#include <shardopt/engine/state_access.hpp>
#include <shardopt/engine/updater.hpp>
#include <shardopt/engine/verdict.hpp>
#include <shardopt/engine/weight_gatherer.hpp>

namespace shardopt::detail {

class LockFile;

/// Owns an optimizer's parts, and knows whether its state is there to be used. One lock covers all of it.
class Parts {
 public:
  // Recursive, since `initialize` calls back into the user's code.
  using Lock = std::unique_lock<std::recursive_mutex>;

  enum class Scope : std::uint8_t { Weights, Everything };

  /// Collective.
  Parts(std::shared_ptr<Backend> erased, Model described, const Configuration& configuration,
        const Introductions& introductions)
      : backend(std::move(erased)),
        model(std::move(described)),
        plan(model, configuration.sharding),
        groups(configuration),
        channel(*backend, plan, introductions.identity),
        verdict(channel, model, plan, configuration.verdict_rules(), introductions),
        updater(channel, plan, verdict, reducer, states, weights, introductions.neighbours) {
    check_swap_files();
    // Now, or the first save would pause for each of its pages.
    std::fill_n(snapshot->at(), plan.snapshot_bytes, std::byte{});
  }

  [[nodiscard]] Lock lock() { return Lock(mutex_); }

  /// The same, but throws if the state or the communicator has been lost.
  [[nodiscard]] Lock lock_intact() {
    Lock held = lock();
    if (!lost_state_.empty()) throw IoError({"this optimizer has lost its state: ", lost_state_});
    backend->poll();
    return held;
  }

  void check_initialized(std::string_view operation) const {
    if (!initialized_) throw UsageError({operation, " needs weights; call initialize first"});
  }

  void check_between_steps(std::string_view operation) const {
    if (reducer.window().passes > 0)
      throw UsageError({operation, " comes between a backward pass and its step; call step or discard_step first"});
  }

  /// Throws unless the weights can be changed now, in order with `stream`.
  void check_weights_changeable(std::string_view operation, Stream stream) const {
    gatherer.check_no_lease(operation);
    backend->check_stream(stream);
    gatherer.readers().check_streams(*backend);
  }

  /// Collective, after each use of them.
  void check_swap_files() {
    if (plan.state.place != Place::File) return;
    lost_state_ = consensus.first_failure(states.state().failure());
    if (lost_state_.empty()) return;
    if (backend->verdict() != nullptr) backend->abort(lost_state_);  // the other parts of the model have not heard
    throw IoError({lost_state_});
  }

  /// Collective. `fill` sets this rank's shards. If it throws, the optimizer waits for new state.
  template <class Fill>
  void replace_state(std::string_view operation, Scope scope, Stream stream, const Fill& fill) {
    check_weights_changeable(operation, stream);
    if (!initialized_ && last_replaced_ > scope)
      throw UsageError({"a load has failed halfway, so only a whole checkpoint can be loaded now"});
    last_replaced_ = scope;
    initialized_ = false;
    change_weights(stream, [&] {
      fill();
      for (std::size_t bucket = 0; bucket < plan.layout.buckets().size(); ++bucket) weights.refresh(bucket);
    });
    check_swap_files();
    initialized_ = true;
    channel.note(Channel::kInitialized);  // at stage 3 nothing else would show that a rank left this call out
  }

  /// `change` comes between the earlier and the later work of `stream` and of every lease's stream. With `overlap`, the
  /// later work of `stream` goes ahead, and `change` must refresh each block that it changes.
  template <class Change>
  void change_weights(Stream stream, const Change& change, bool overlap = false) {
    begin_change(stream);
    change();
    end_change(stream, overlap);
  }

  const std::shared_ptr<Backend> backend;
  const Model model;
  const StoragePlan plan;
  GroupTable groups;
  Channel channel;
  Consensus consensus{channel};
  Verdict verdict;
  WeightStore weights{channel, plan};
  StateStore states{channel, model, plan};
  WeightGatherer gatherer{channel, model, plan, weights};
  GradientReducer reducer{channel, plan, states, verdict.squares(), verdict.spare_squares()};
  GradientCollector collector{channel, model, plan, reducer};
  StateAccess access{channel, model, plan, states, weights};
  /// A pending save shares it.
  const std::shared_ptr<const Buffer> snapshot =
      std::make_shared<Buffer>(*backend, plan.snapshot_bytes, Placing::Host, "the snapshot");
  Updater updater;
  /// On the directories that this optimizer has saved to, the most recent last.
  std::vector<std::shared_ptr<LockFile>> directory_locks;
  std::vector<ModelBuffer> model_buffers;
  CheckpointHooks checkpoint_hooks;

 private:
  void begin_change(Stream stream) {
    gatherer.invalidate();
    gatherer.readers().extend(weights.fence());
    weights.fence().extend_to(stream);
    weights.fence().hold(channel.stream());
    weights.wait_for_readers();
  }

  void end_change(Stream stream, bool overlap) const {
    weights.fence().move_to(channel.stream());
    if (!overlap) {
      weights.publish_all();
      weights.fence().hold(stream);
    }
    gatherer.readers().hold(weights.fence());
    backend->poll();
  }

  std::recursive_mutex mutex_;
  std::string lost_state_;
  bool initialized_ = false;
  Scope last_replaced_ = Scope::Weights;
};

}  // namespace shardopt::detail
