#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

namespace shardopt::detail {

/// Who works on a part: the engine's stream, or the calling thread.
enum class Side : std::uint8_t { Stream, Host };

enum class Use : std::uint8_t { Read, Overwrite, Modify };

/// One bucket's share of a home, and what is to be done with it.
struct Visit {
  std::size_t bucket;
  std::size_t offset, bytes;
  Side side;
  Use use;
};

/// Holds one kind of state, and shows it a bucket at a time to whoever works on it. An offload policy only chooses
/// homes, so the reduction and the update are the same code under all.
class Home {
 public:
  Home() = default;
  Home(const Home&) = delete;
  Home& operator=(const Home&) = delete;
  virtual ~Home() = default;

  /// Announces a visit to every bucket in order, or to none.
  virtual void begin_sweep() {}
  /// The part, valid until `close`. The host may visit only after `join` and a wait for the stream.
  virtual std::byte* open(const Visit& visit) = 0;
  virtual void close(const Visit& visit) = 0;
  /// Puts the engine's later work after all of the home's transfers.
  virtual void join() {}

  /// Waits. Where the host can read and write the state at `offset` until the engine's next work, or null if nowhere.
  virtual std::byte* host_address(std::size_t offset) = 0;

  // For a home that may have no such address. They wait.
  virtual void read(std::size_t /*offset*/, std::span<std::byte> /*to*/) {
    throw std::logic_error("this home is read in place");
  }
  virtual void write(std::size_t /*offset*/, std::span<const std::byte> /*from*/) {
    throw std::logic_error("this home is written in place");
  }

  /// Empty unless the state has been lost. Its calls then do nothing, so that the ranks stay in step.
  [[nodiscard]] virtual std::string failure() { return {}; }
};

}  // namespace shardopt::detail
