#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include <shardopt/engine/state_store.hpp>

namespace shardopt::detail {

/// What this rank's passes since the last step add up to, besides the gradient itself.
struct Window {
  std::size_t passes = 0;
  double weight = 0;
  bool has_last_pass = false;
  std::vector<bool> has_gradient;  ///< by tensor
};

/// Sums blocks of gradients over passes and ranks into the gradient shard, and their squares for the norm.
class GradientReducer {
 public:
  GradientReducer(Channel& channel, const StoragePlan& plan, const StateStore& state, kernels::ExactSum* squares,
                  kernels::ExactSum* spare_squares)
      : channel_(channel),
        plan_(plan),
        state_(state),
        squares_(squares),
        spare_squares_(spare_squares),
        accumulator_(channel.backend(), plan.accumulator.bytes, Placing::Sendable, "the gradient accumulator"),
        window_{.has_gradient = std::vector<bool>(plan.layout.tensor_count())},
        borrowed_(plan.layout.blocks().size()) {}

  [[nodiscard]] const Window& window() const { return window_; }

  /// Nothing can be added after the accumulator has been sent, or the replicas have been summed.
  [[nodiscard]] bool takes_passes() const {
    return !window_.has_last_pass && !joins_replicas_ && (!is_once_per_step() || shard_ == Shard::Empty);
  }

  /// Whether the window's gradient lies in the buffers that were added, which must then be left as they are.
  [[nodiscard]] bool is_borrowing() const { return shard_ == Shard::Borrowed; }

  [[nodiscard]] ConstElements borrowed(std::size_t bucket) const {
    const Bucket& layout = plan_.layout.buckets()[bucket];
    return borrowed_[layout.block].slice(layout.offset, layout.elements);
  }

  /// The borrowed blocks must then be added again, which reduces them into the shard.
  void stop_borrowing() { begin_reduction(); }

  /// A block's part of the gradient shard, which a window that borrows leaves unused.
  [[nodiscard]] std::byte* get_shard_memory(std::size_t block) const {
    const std::size_t bucket = plan_.layout.blocks()[block].first_bucket;
    return state_.gradients().open(state_.gradient_visit(bucket, Side::Stream, Use::Overwrite));
  }

  void begin_pass(const PassOptions& options) {
    ++window_.passes;
    window_.weight += options.weight;
    window_.has_last_pass = options.last;
    sends_this_pass_ = !is_once_per_step() || options.last;
    if (sends_this_pass_) begin_reduction();
    joins_replicas_ = has_replicas() && options.last;
    if (window_.passes == 1 && plan_.sharding.may_borrow_gradients() && (options.last || expects_one_pass_))
      shard_ = Shard::Borrowed;
  }

  void mark_present(TensorId tensor) { window_.has_gradient[tensor.index] = true; }

  /// Enqueues all reading of `gradients`. Every rank adds each block once a pass, from the last to the first.
  void add(std::size_t block, ConstElements gradients) {
    const bool is_first_pass = window_.passes == 1;
    if (is_borrowing()) borrowed_[block] = gradients;
    if (!is_once_per_step()) return reduce(block, gradients, !is_first_pass);
    channel_.backend().launch(kernels::Convert{.to = accumulator(block), .from = gradients, .add = !is_first_pass},
                              channel_.stream());
    if (sends_this_pass_) reduce(block, accumulator(block), false);
  }

  /// The gradient shard was changed behind the reducer's back.
  void mark_edited(TensorId tensor) {
    mark_present(tensor);
    shard_ = Shard::Edited;
  }

  /// Makes the shard and its squares stand for the whole window.
  void complete() {
    if (shard_ == Shard::Empty && is_once_per_step()) send_accumulator();
    if (shard_ == Shard::Empty) clear_squares();
    if (shard_ == Shard::Reduced && has_replicas() && !joins_replicas_) join_all_replicas();
    if (shard_ == Shard::Edited) recount_squares();
  }

  /// Takes back `complete`, on all ranks alike.
  void reopen() {
    if (!is_once_per_step()) return;
    shard_ = Shard::Empty;
    joins_replicas_ = false;
  }

  void start_new_window() {
    expects_one_pass_ = window_.passes == 1;
    joins_replicas_ = false;
    std::fill(window_.has_gradient.begin(), window_.has_gradient.end(), false);
    window_ = {.has_gradient = std::move(window_.has_gradient)};
    shard_ = Shard::Empty;
  }

 private:
  enum class Shard : std::uint8_t { Empty, Borrowed, Reduced, Edited };

  [[nodiscard]] bool has_replicas() const { return plan_.sharding.layout.replicas > 1; }
  [[nodiscard]] bool is_once_per_step() const { return plan_.sharding.schedule == Schedule::OncePerStep; }

  [[nodiscard]] Elements accumulator(std::size_t block) const {
    return elements_of(accumulator_.at<float>(plan_.accumulator.offsets[block]), plan_.layout.blocks()[block].elements);
  }

  // Calls `launch` with a kernel that lacks only its pieces.
  template <class Launch>
  void visit_shard(std::size_t bucket, bool accumulate, const Launch& launch) {
    const Visit visit = state_.gradient_visit(bucket, Side::Stream, accumulate ? Use::Modify : Use::Overwrite);
    auto* shard = reinterpret_cast<float*>(state_.gradients().open(visit));
    launch(kernels::Reduce{.slices = state_.slices(bucket, Side::Stream),
                           .shard = is_borrowing() ? nullptr : shard,
                           .accumulate = accumulate,
                           .squares = squares_});
    state_.gradients().close(visit);
  }

  void clear_squares() { channel_.backend().zero(squares_, sizeof *squares_, channel_.stream()); }

  // Each reduction squares the sum so far, so the norm is ready whichever pass turns out to be the last.
  void begin_reduction() {
    clear_squares();
    shard_ = Shard::Reduced;
  }

  void reduce(std::size_t block, ConstElements gradients, bool accumulate) {
    const Block& layout = plan_.layout.blocks()[block];
    // Downwards, like the blocks, so that buckets that follow each other take different offload buffers.
    for (std::size_t bucket = layout.end_bucket; bucket-- > layout.first_bucket;) {
      visit_shard(bucket, accumulate, [&](const kernels::Reduce& kernel) {
        kernels::Reduce local = kernel;
        if (has_replicas()) local.squares = spare_squares_;
        channel_.reduce_bucket(bucket, gradients, local);
        if (joins_replicas_) join_replicas(bucket, kernel);
      });
    }
  }

  void join_replicas(std::size_t bucket, const kernels::Reduce& kernel) {
    channel_.sum_over_replicas(bucket, kernel.shard, state_.slice_of_everything(), spare_squares_);
    square(kernel);
  }

  void square(const kernels::Reduce& kernel) {
    channel_.backend().launch(kernels::Reduce{.slices = kernel.slices,
                                              .pieces = {.first = reinterpret_cast<const std::byte*>(kernel.shard)},
                                              .piece_count = 1,
                                              .squares = squares_},
                              channel_.stream());
  }

  // Starts the squares afresh, and shows `work` every shard, in the order of a pass.
  template <class Work>
  void revisit_shards(const Work& work) {
    begin_reduction();
    for (std::size_t bucket = plan_.layout.buckets().size(); bucket-- > 0;) {
      if (!plan_.layout.block_of(bucket).kind.frozen)
        visit_shard(bucket, true, [&](const kernels::Reduce& kernel) { work(bucket, kernel); });
    }
  }

  void join_all_replicas() {
    joins_replicas_ = true;
    revisit_shards([&](std::size_t bucket, const kernels::Reduce& kernel) { join_replicas(bucket, kernel); });
  }

  void send_accumulator() {
    if (window_.passes == 0) accumulator_.zero();
    begin_reduction();
    joins_replicas_ = has_replicas();
    for (std::size_t block = plan_.layout.blocks().size(); block-- > 0;) {
      if (!plan_.layout.blocks()[block].kind.frozen) reduce(block, accumulator(block), false);
    }
  }

  void recount_squares() {
    revisit_shards([&](std::size_t /*bucket*/, const kernels::Reduce& kernel) { square(kernel); });
  }

  Channel& channel_;
  const StoragePlan& plan_;
  const StateStore& state_;
  kernels::ExactSum* squares_;
  kernels::ExactSum* spare_squares_;  // for sums that are not the whole gradient yet
  Buffer accumulator_;
  Window window_;
  std::vector<ConstElements> borrowed_;  // by block
  Shard shard_ = Shard::Empty;
  bool sends_this_pass_ = false;
  bool expects_one_pass_ = false;
  bool joins_replicas_ = false;  // in this window, already or with the reduction under way
};

}  // namespace shardopt::detail
