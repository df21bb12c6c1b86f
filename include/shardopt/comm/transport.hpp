#pragma once

#include <concepts>
#include <cstddef>
#include <exception>
#include <span>
#include <string_view>
#include <utility>

#include <shardopt/comm/communicator.hpp>
#include <shardopt/comm/failure_latch.hpp>

namespace shardopt {

/// A blocking way to move host bytes between ranks.
///
/// `fetch` is the one collective. Rank r offers rank q the piece at `send + q * stride`; it sets `pieces[r]` to where
/// this rank can read r's piece, be that r's own memory or place r of `receive`. They stay readable until `release`,
/// which returns when no rank reads `send` any more. A `fetch` that throws is not released. `abort` may come from
/// any thread, and makes the other ranks' `fetch` throw.
template <class T>
concept Transport = std::move_constructible<T> &&
    requires(T& transport, const Transfer& transfer, std::size_t stride, std::span<const std::byte*> pieces) {
  { transport.rank() } -> std::convertible_to<int>;
  { transport.size() } -> std::convertible_to<int>;
  transport.fetch(transfer, stride, pieces);
  transport.release();
  transport.abort(std::string_view{});
};

namespace detail {

/// The part of a Communicator that turns a Transport's exceptions into a lasting failure.
template <Transport T>
class GuardedTransport {
 public:
  explicit GuardedTransport(T transport) : transport_(std::move(transport)) {}

  [[nodiscard]] int rank() const { return transport_.rank(); }
  [[nodiscard]] int size() const { return transport_.size(); }

  void poll() const { latch_.poll(); }

  void abort(std::string_view reason) {
    if (latch_.fail_by_abort(rank(), reason)) transport_.abort(reason);
  }

 protected:
  [[nodiscard]] T& transport() { return transport_; }

  /// An exception fails the communicator, and is thrown from the next `poll`.
  template <class Call>
  void guarded(const Label& label, const Call& call) noexcept {
    try {
      call();
    } catch (const MismatchError&) {
      latch_.fail(std::current_exception());  // every rank finds this out by itself
    } catch (...) {
      fail_in(label, describe_current_exception());
    }
  }

  /// False after a failure.
  bool try_fetch(const Transfer& transfer, std::size_t stride, std::span<const std::byte*> pieces) {
    if (fetched_) fail_in(transfer.label, "two threads use the communicator at once");
    if (latch_.has_failed()) return false;
    guarded(transfer.label, [&] {
      transport_.fetch(transfer, stride, pieces);
      fetched_ = true;
      label_ = transfer.label;
    });
    return fetched_;
  }

  void release_fetched() {
    if (std::exchange(fetched_, false)) guarded(label_, [&] { transport_.release(); });
  }

 private:
  void fail_in(const Label& label, std::string_view cause) {
    if (latch_.fail_in(label, rank(), cause)) transport_.abort(cause);
  }

  T transport_;
  FailureLatch latch_;
  bool fetched_ = false;
  Label label_;
};

}  // namespace detail
}  // namespace shardopt
