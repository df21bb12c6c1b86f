#pragma once

#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include <shardopt/engine/engine.hpp>

namespace shardopt {

/// The buffers into which one unit's gradients are written, valid until the unit is done.
///
/// Asking for a tensor's span is what gives it a gradient in this pass, so ask again in each pass. A tensor that
/// nobody asks for has none, and is left alone by the step.
template <ElementOrAny Gradient>
class UnitGradients {
 public:
  UnitGradients(std::shared_ptr<detail::Engine> engine, detail::PassId pass, UnitId unit)
      : engine_(std::move(engine)), pass_(pass), unit_(unit) {}

  [[nodiscard]] const Model& model() const { return engine_->model(); }

  /// A span of Gradient, or Elements if that is AnyElement.
  [[nodiscard]] auto operator[](TensorKey tensor) const {
    if constexpr (Element<Gradient>) {
      return as<Gradient>(tensor);
    } else {
      return engine_->claim_gradient(pass_, unit_, tensor.in(engine_->model()), std::nullopt);
    }
  }

  /// `as<float>` is for a tensor that is kept in fp32.
  template <Element T>
  [[nodiscard]] std::span<T> as(TensorKey tensor) const {
    const Elements gradient = engine_->claim_gradient(pass_, unit_, tensor.in(engine_->model()), kFormatOf<T>);
    return {gradient.as<T>(), gradient.count};
  }

 private:
  std::shared_ptr<detail::Engine> engine_;
  detail::PassId pass_;
  UnitId unit_;
};

/// One micro-batch's backward pass. Any thread may call it. A call without a stream uses the pass's own.
///
/// Its destructor does nothing: a pass that was left unfinished, by an exception say, is dropped with `discard_step`.
template <ElementOrAny Gradient>
class [[nodiscard]] BackwardPass {
 public:
  BackwardPass(std::shared_ptr<detail::Engine> engine, const PassOptions& options, Stream stream)
      : engine_(std::move(engine)), id_(engine_->begin_pass(options, stream)), stream_(stream) {}
  BackwardPass(BackwardPass&&) noexcept = default;
  BackwardPass& operator=(BackwardPass&&) noexcept = default;
  ~BackwardPass() = default;

  /// What to multiply the loss by. It is 1 unless the precision has fp16 in it; then it waits for the last verdict.
  [[nodiscard]] float loss_scale() const {
    return engine().plan().sharding.layout.formats.scales_loss() ? engine().ledger().scaler.scale : 1.0F;
  }

  /// The same number in device memory, for the kernel that seeds the backward pass. The host does not wait.
  [[nodiscard]] const float* loss_scale_on_device(std::optional<Stream> stream = {}) const {
    return engine().loss_scale_for(stream.value_or(stream_));
  }

  /// For work on the stream. It may be called again for the same unit, and then keeps what has been written.
  UnitGradients<Gradient> gradients(UnitId unit, Contents contents = Contents::Zeros,
                                    std::optional<Stream> stream = {}) {
    engine().open_gradients(id_, unit, contents, stream.value_or(stream_));
    return {engine_, id_, unit};
  }

  /// Copies in one contribution to a tensor's gradient. Later work on the stream may reuse `gradient`.
  void push(TensorKey tensor, ConstElements gradient, std::optional<Stream> stream = {}) {
    engine().push(id_, tensor.in(engine().model()), gradient, stream.value_or(stream_));
  }

  template <class Values>
  requires requires(const Values& values) { std::data(values); }
  void push(TensorKey tensor, const Values& gradient, std::optional<Stream> stream = {}) {
    push(tensor, elements_of(std::data(gradient), std::size(gradient)), stream);
  }

  /// Says that the unit's gradients are all written, or enqueued, so that their reduction can start.
  void done(UnitId unit) { engine().done(id_, unit); }

  /// Calls `done` for the units that are left, and ends the pass. It does not wait for the reductions.
  void finish() { engine().finish(id_); }

 private:
  [[nodiscard]] detail::Engine& engine() const {
    if (engine_ == nullptr) throw UsageError({"this backward pass has been moved from"});
    return *engine_;
  }

  std::shared_ptr<detail::Engine> engine_;
  detail::PassId id_;
  Stream stream_;
};

}  // namespace shardopt
