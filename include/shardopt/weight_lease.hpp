#pragma once

#include <memory>
#include <optional>
#include <span>
#include <utility>

#include <shardopt/engine/engine.hpp>

namespace shardopt {

/// Keeps one unit's weights whole and readable, by work on the stream that it was taken for, until it ends.
/// Ending a lease never communicates.
template <ElementOrAny Weight>
class [[nodiscard]] WeightLease {
 public:
  WeightLease(std::shared_ptr<detail::Engine> engine, UnitId unit, Stream stream)
      : engine_(std::move(engine)), unit_(unit), stream_(stream) {
    engine_->lease(unit, stream);
  }
  WeightLease(WeightLease&&) noexcept = default;
  WeightLease& operator=(WeightLease&& other) noexcept {
    if (this == &other) return *this;
    release();
    engine_ = std::move(other.engine_);
    unit_ = other.unit_;
    stream_ = other.stream_;
    return *this;
  }
  ~WeightLease() { release(); }

  [[nodiscard]] UnitId unit() const { return unit_; }
  [[nodiscard]] const Model& model() const { return engine().model(); }

  /// A span of Weight, or ConstElements if that is AnyElement.
  [[nodiscard]] auto operator[](TensorKey tensor) const& {
    if constexpr (Element<Weight>) {
      return as<Weight>(tensor);
    } else {
      return elements(tensor, std::nullopt);
    }
  }

  /// `as<float>` is for a tensor that is kept in fp32.
  template <Element T>
  [[nodiscard]] std::span<const T> as(TensorKey tensor) const& {
    const ConstElements weights = elements(tensor, kFormatOf<T>);
    return {weights.as<T>(), weights.count};
  }

  // The span would outlive the lease: keep the lease in a variable.
  void operator[](TensorKey) const&& = delete;
  template <Element T>
  void as(TensorKey) const&& = delete;

  /// Ends the lease early.
  void release() noexcept {
    if (engine_ != nullptr) std::exchange(engine_, nullptr)->release(unit_, stream_);
  }

 private:
  [[nodiscard]] ConstElements elements(TensorKey tensor, std::optional<Format> format) const {
    return engine().leased_weights(unit_, tensor.in(model()), format);
  }

  [[nodiscard]] detail::Engine& engine() const {
    if (engine_ == nullptr) throw UsageError({"the lease on unit ", unit_, " has ended"});
    return *engine_;
  }

  std::shared_ptr<detail::Engine> engine_;
  UnitId unit_;
  Stream stream_;
};

}  // namespace shardopt
