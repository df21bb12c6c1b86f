#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <vector>

#include <shardopt/comm/label.hpp>
#include <shardopt/device/device.hpp>

namespace shardopt {

/// One collective. `bytes` is the size of one piece, and `receive` has room for a piece from each rank.
struct Transfer {
  Label label{};
  const std::byte* send = nullptr;
  std::byte* receive = nullptr;
  std::size_t bytes = 0;
};

/// Moves bytes between ranks, in the order of the calls, on a stream of its own.
///
/// After a failure every collective does nothing, and `poll` and `wait` throw. `poll` may be called from any thread
/// at any time; the rest is called by one thread at a time.
template <class C>
concept Communicator = requires(C& comm, const Transfer& transfer, Event event, std::string_view reason) {
  requires Device<std::remove_reference_t<decltype(comm.device())>>;
  { comm.rank() } -> std::convertible_to<int>;
  { comm.size() } -> std::convertible_to<int>;
  { comm.stream() } -> std::same_as<Stream>;

  // `send` holds one piece for each rank. Work on the stream may read the pieces sent to this rank until `release`;
  // work after that may overwrite `send`.
  { comm.exchange(transfer) } -> std::same_as<Pieces>;
  comm.release();
  // `send` holds one piece, and may be this rank's place in `receive`.
  comm.all_gather(transfer);
  // The same on host memory, finished on return.
  comm.all_gather_host(transfer);

  comm.poll();
  comm.wait(event);    // blocks the host, but no longer than a deadline
  comm.abort(reason);  // fails the communicator, on the other ranks too
};

/// How gradients are summed over ranks.
enum class Reduction : std::uint8_t {
  Ordered,       ///< by the library's kernel, in rank order and in fp32, after an exchange in the gradients' format
  Native,        ///< by the transport's own reduce-scatter, in fp32
  NativeNarrow,  ///< the same in the gradients' format: half the bytes, but 16-bit sums round at every hop
};

constexpr std::string_view name_of(Reduction reduction) {
  if (reduction == Reduction::Ordered) return "Ordered";
  return reduction == Reduction::Native ? "Native" : "NativeNarrow";
}

/// A communicator may also have a reduce-scatter of its own. `send` holds one piece for each rank, and `receive` takes
/// the sum of this rank's pieces; it may be this rank's place in `send`.
template <class C>
concept ReducesNatively = requires(C& comm, const Transfer& transfer) {
  { comm.reduction() } -> std::same_as<Reduction>;
  comm.reduce_scatter(transfer, Format::Fp32);
};

/// A communicator may also provide the memory that it sends from, so that other ranks can read it in place.
/// All ranks allocate together, and each frees by itself.
template <class C>
concept AllocatesSendBuffers = requires(C& comm, void* memory, std::size_t bytes) {
  { comm.allocate(bytes) } -> std::same_as<void*>;
  comm.deallocate(memory, bytes);
};

/// A communicator whose abort can let a peer's collective end with stale data has a flag in pinned memory, which it
/// sets first. The flag travels with the step's decision, after the gradients, and makes every rank refuse the step.
template <class C>
concept AbortsRunningCollectives = requires(C& comm) {
  { comm.get_abort_flag() } -> std::same_as<const bool*>;
};

namespace detail {

/// Collective. Every rank's value, by rank.
template <class C, class Value>
std::vector<Value> gather_from_all(C& comm, const Value& mine, const Label& label = {}) {
  std::vector<Value> all(static_cast<std::size_t>(comm.size()));
  comm.all_gather_host(
      {label, reinterpret_cast<const std::byte*>(&mine), reinterpret_cast<std::byte*>(all.data()), sizeof mine});
  return all;
}

}  // namespace detail
}  // namespace shardopt
