#pragma once

// The rig's interfaces, implemented on the real optimizer.

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>

#include <shardopt/adapters/any_optimizer.hpp>
#include <shardopt/engine/resources.hpp>

#include "rig.hpp"

namespace testing {

/// Stands for the user's kernels: it moves values on a stream of its own, and waits only when asked to.
class UserStream {
 public:
  UserStream(detail::Backend& backend, Stream stream) : backend_(backend), stream_(stream) {}
  UserStream(const UserStream&) = delete;
  UserStream& operator=(const UserStream&) = delete;
  ~UserStream() {
    detail::while_tearing_down([&] { wait(); });
  }

  [[nodiscard]] Stream stream() const { return stream_; }

  /// In pinned memory.
  Elements stage(const Values& values, float scale, Format format) {
    const Elements staged = keep(values.size(), format, detail::Placing::Pinned);
    staged.visit([&]<class T>(std::span<T> typed) {
      std::transform(values.begin(), values.end(), typed.begin(), [&](float value) { return T(value * scale); });
    });
    return staged;
  }

  Elements upload(ConstElements from) { return copy(from, keep(from.count, from.format, detail::Placing::Device)); }

  Elements copy(ConstElements from, Elements to) {
    if (from.count > 0) backend_.copy(to.data, from.data, from.bytes(), stream_);
    return to;
  }

  void clobber(Elements values) {
    if (values.count > 0) backend_.zero(values.data, values.bytes(), stream_);
  }

  Later<Values> read(ConstElements from) {
    return [to = copy(from, keep(from.count, from.format, detail::Placing::Pinned)), this] {
      wait();
      Values values;
      to.visit([&](auto typed) { values.assign(typed.begin(), typed.end()); });
      return values;
    };
  }

 private:
  // Allocating is slow on a GPU, so small pieces share a chunk.
  struct Heap {
    std::deque<detail::Buffer> chunks;
    std::size_t used = 0, room = 0;
  };

  // Pieces are not aligned beyond a float, as a user's need not be.
  Elements keep(std::size_t count, Format format, detail::Placing placing) {
    const std::lock_guard lock(mutex_);
    Heap& heap = placing == detail::Placing::Pinned ? pinned_ : device_;
    const std::size_t bytes = detail::round_up(count * size_of(format) + 1, sizeof(float));
    if (heap.used + bytes > heap.room) {
      heap.chunks.emplace_back(backend_, heap.room = std::max<std::size_t>(bytes, 1 << 16), placing, "a test");
      heap.used = 0;
    }
    return {heap.chunks.back().at(std::exchange(heap.used, heap.used + bytes)), count, format};
  }

  void wait() { detail::Fence(backend_).move_to(stream_); }

  detail::Backend& backend_;
  Stream stream_;
  std::mutex mutex_;
  Heap pinned_, device_;
};

inline Later<StepResult> later(const StepReport& report) {
  return [=] { return StepResult{report.outcome(), report.gradient_norm(), report.loss_scale(), report.steps()}; };
}

inline AnyGroup any_group(const Adam::Group& group) { return AnyGroup::of(detail::GroupSettings::of<Adam>(group)); }

inline AnyOptions any_options(const AdamOptions& options) {
  AnyOptions result{{},
                    options.max_gradient_norm,
                    options.loss_scaling,
                    options.max_consecutive_skips,
                    options.schedule,
                    options.bucket_elements,
                    options.buffers,
                    options.offload,
                    options.snapshot,
                    options.rounding_seed};
  for (const Adam::Group& group : options.groups) result.groups.push_back(any_group(group));
  return result;
}

class RealLease final : public Lease {
 public:
  RealLease(WeightLease<AnyElement> lease, UserStream& user) : lease_(std::move(lease)), user_(user) {}

  Later<Values> read(TensorId tensor) override { return user_.read(lease_[tensor]); }
  [[nodiscard]] const void* address(TensorId tensor) const override { return lease_[tensor].data; }

 private:
  WeightLease<AnyElement> lease_;
  UserStream& user_;
};

class RealPass final : public Pass {
 public:
  RealPass(BackwardPass<AnyElement> pass, const AnyOptimizer& optimizer, UserStream& user)
      : pass_(std::move(pass)), scale_(pass_.loss_scale()), optimizer_(optimizer), user_(user) {}

  void write(TensorId tensor, const Values& gradient, Contents contents) override {
    const Elements buffer = pass_.gradients(optimizer_.model()[tensor].unit, contents)[tensor];
    user_.copy(user_.stage(gradient, scale_, buffer.format), buffer);
  }
  const void* claim(TensorId tensor) override { return pass_.gradients(optimizer_.model()[tensor].unit)[tensor].data; }
  void push(TensorId tensor, const Values& gradient) override {
    const Format format = optimizer_.layout().formats_of(optimizer_.model()[tensor]).gradient;
    const Elements source = user_.upload(user_.stage(gradient, scale_, format));
    pass_.push(tensor, source);
    user_.clobber(source);
  }
  void done(UnitId unit) override { pass_.done(unit); }
  void finish() override { pass_.finish(); }
  Later<Values> read_loss_scale() override { return user_.read(elements_of(pass_.loss_scale_on_device(), 1)); }

 private:
  BackwardPass<AnyElement> pass_;
  float scale_;
  const AnyOptimizer& optimizer_;
  UserStream& user_;
};

class RealOptimizer final : public Optimizer {
 public:
  RealOptimizer(AnyOptimizer real, UserStream& user) : real_(std::move(real)), user_(user) {}

  void initialize(const Fill& fill) override {
    const auto by_range = [&](TensorId tensor, std::size_t first, std::span<float> values) {
      for (float& value : values) value = fill(tensor, first++);
    };
    real_.initialize(by_range, user_.stream());
  }
  std::unique_ptr<Lease> weights(UnitId unit) override {
    return std::make_unique<RealLease>(real_.weights(unit, user_.stream()), user_);
  }
  void prefetch(UnitId unit) override { real_.prefetch(unit); }
  std::unique_ptr<Pass> begin_backward(const PassOptions& options) override {
    return std::make_unique<RealPass>(real_.begin_backward(options, user_.stream()), real_, user_);
  }
  Later<StepResult> start_step(const StepOptions& options) override {
    return later(real_.step(options, user_.stream()));
  }
  void discard_step() override { real_.discard_step(); }
  double gradient_norm(const StepOptions& options) override { return real_.gradient_norm(options); }
  Adam::Group group(GroupId id) override {
    const AnyGroup any = real_.group(id);
    return {*any.lr, *any.beta1, *any.beta2, *any.eps, *any.weight_decay, *any.decay};
  }
  void set_group(GroupId id, const Adam::Group& values) override { real_.set_group(id, any_group(values)); }
  Values read(TensorKey tensor, Field field) override { return real_.read(tensor, field); }
  void write(TensorKey tensor, Field field, const Values& values, std::size_t first) override {
    real_.write(tensor, field, first, values, user_.stream());
  }
  std::uint64_t steps() override { return real_.steps(); }
  std::uint64_t steps(TensorKey tensor) override { return real_.steps(tensor); }
  float loss_scale() override { return real_.loss_scale(); }
  const Model& model() override { return real_.model(); }
  MemoryPlan memory_plan() override { return real_.memory_plan(); }
  Statistics statistics() override { return real_.statistics(); }
  AnyOptimizer& real() override { return real_; }

 private:
  AnyOptimizer real_;
  UserStream& user_;
};

template <class Comm>
class RankOf final : public Rank {
 public:
  RankOf(Comm& comm, Stream user_stream) : RankOf(Topology(comm), comm.rank(), user_stream) {}
  RankOf(const Topology<Comm>& topology, int rank, Stream user_stream)
      : topology_(topology), rank_(rank), backend_(topology.shards()), user_(backend_, user_stream) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return topology_.shards().size(); }

  using Rank::construct;
  std::unique_ptr<Optimizer> construct(const Model& model, const AdamOptions& options,
                                       const Strategy& strategy) override {
    return construct(strategy, model, any_options(options));
  }
  std::unique_ptr<Optimizer> construct(const Strategy& strategy, const Model& model,
                                       const AnyOptions& options) override {
    AnyOptions complete = options;
    if (complete.offload.directory.empty()) complete.offload.directory = ".";
    return std::make_unique<RealOptimizer>(AnyOptimizer(strategy, model, topology_, complete), user_);
  }

 private:
  Topology<Comm> topology_;
  int rank_;
  detail::BackendFor<Comm> backend_;
  UserStream user_;
};

}  // namespace testing
