#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <shardopt/engine/channel.hpp>

namespace shardopt::detail {

/// Lets all data-parallel ranks, replicas included, fail together. Every call is collective.
class Consensus {
 public:
  explicit Consensus(Channel& channel) : channel_(channel), ranks_(channel.backend(), channel.backend().replicas()) {}

  [[nodiscard]] std::size_t rank() const { return ranks_.rank(); }
  [[nodiscard]] std::size_t get_rank_count() const { return ranks_.size(); }

  template <class Value>
  std::vector<Value> gather(const Value& own) {
    return gather_from_all(ranks_, own, channel_.next_label(Purpose::Agreement));
  }

  std::vector<std::string> gather_text(std::string own) {
    const std::vector<std::size_t> lengths = gather(own.size());
    own.resize(*std::max_element(lengths.begin(), lengths.end()) + 1);
    std::string all(lengths.size() * own.size(), '\0');
    ranks_.all_gather_host({channel_.next_label(Purpose::Agreement), reinterpret_cast<const std::byte*>(own.data()),
                            reinterpret_cast<std::byte*>(all.data()), own.size()});
    std::vector<std::string> texts(lengths.size());
    for (std::size_t rank = 0; rank < texts.size(); ++rank) texts[rank] = all.substr(rank * own.size(), lengths[rank]);
    return texts;
  }

  /// Throws a MismatchError on all ranks unless they give the same `value`.
  void check_equal(std::uint64_t value, std::string_view difference) {
    const std::vector<std::uint64_t> values = gather(value);
    for (std::size_t other = 1; other < values.size(); ++other) {
      if (values[other] != values[0]) throw MismatchError({difference, " on ranks 0 and ", other});
    }
  }

  /// A communicator has no broadcast, so this gathers a chunk at a time and keeps rank 0's.
  void broadcast_from_rank_zero(std::span<std::byte> bytes) {
    if (ranks_.size() == 1) return;
    const std::size_t chunk_bytes = std::min(bytes.size(), divide_up(kMaxGatherBytes, ranks_.size()));
    std::vector<std::byte> gathered(chunk_bytes * ranks_.size());
    for (std::size_t offset = 0; offset < bytes.size(); offset += chunk_bytes) {
      const std::size_t count = std::min(chunk_bytes, bytes.size() - offset);
      ranks_.all_gather_host({channel_.next_label(Purpose::Agreement), &bytes[offset], gathered.data(), count});
      std::copy_n(gathered.data(), count, &bytes[offset]);
    }
  }

  /// The failure of the first rank that has one, or nothing.
  std::string first_failure(const std::string& own) {
    const std::byte has_failed = own.empty() ? std::byte{0} : std::byte{1};
    ranks_.all_gather_host({channel_.next_label(Purpose::Agreement), &has_failed, failures_.data(), 1});
    const auto first =
        static_cast<std::size_t>(std::find(failures_.begin(), failures_.end(), std::byte{1}) - failures_.begin());
    if (first == failures_.size()) return {};
    const std::string cause = gather_text(own.substr(0, kMaxFailureBytes))[first];
    return join({ranks_.size() == 1 ? "" : join({"on rank ", first, ", "}), first == rank() ? own : cause});
  }

  /// If `work`, which must not communicate, throws on any rank, all throw a `Failure` with its cause.
  template <class Failure, class Work>
  void together(const Work& work) {
    std::string cause;
    try {
      work();
    } catch (const std::exception&) {
      cause = describe_current_exception();
    }
    if (const std::string first = first_failure(cause); !first.empty()) throw Failure({first});
  }

 private:
  static constexpr std::size_t kMaxFailureBytes = 1 << 16;
  static constexpr std::size_t kMaxGatherBytes = 1 << 24;

  Channel& channel_;
  HostGather ranks_;
  std::vector<std::byte> failures_ = std::vector<std::byte>(ranks_.size());
};

}  // namespace shardopt::detail
