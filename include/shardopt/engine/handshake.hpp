#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <shardopt/core/errors.hpp>
#include <shardopt/core/hash.hpp>
#include <shardopt/device/affinity.hpp>
#include <shardopt/engine/backend.hpp>
#include <shardopt/engine/facts.hpp>

namespace shardopt::detail {

/// The first collectives of an optimizer. Only hashes travel, unless they differ.
class Handshake {
 public:
  explicit Handshake(Backend& inner, Backend* outer = nullptr) : ranks_(inner, outer) {}

  /// Throws on every rank, naming the first difference, unless all ranks have the same facts.
  void compare(const char* topic, const Facts& own) {
    const std::vector<Fact>& facts = own.list();
    std::vector<std::uint64_t> prefixes;
    prefixes.reserve(facts.size());
    for (const Fact& fact : facts) {
      prefixes.push_back(extend_hash(prefixes.empty() ? 0 : prefixes.back(), std::hash<std::string>{}(fact.value)));
    }
    const auto dissenter_up_to = [&](std::size_t last) {
      const auto hashes = gather(prefixes[std::min(last, prefixes.size() - 1)]);
      const auto other = std::find_if(hashes.begin(), hashes.end(), [&](auto hash) { return hash != hashes[0]; });
      return static_cast<std::size_t>(other - hashes.begin()) % hashes.size();  // 0 if all agree
    };
    if (dissenter_up_to(SIZE_MAX) == 0) return;

    std::size_t first = 0;
    for (std::size_t last = gather(facts.size())[0] - 1; first < last;) {
      const std::size_t middle = (first + last) / 2;
      if (dissenter_up_to(middle) == 0) {
        first = middle + 1;
      } else {
        last = middle;
      }
    }
    const std::size_t dissenter = dissenter_up_to(first);
    std::array<char, 512> value{};
    facts[first].value.copy(value.data(), value.size() - 1);
    const auto values = gather(value);
    throw MismatchError({"ranks describe different ", topic, ": ", facts[first].subject, " is ", values[0].data(),
                         " on rank 0 and ", values[dissenter].data(), " on rank ", dissenter});
  }

  /// A number that is equal on all ranks, and tells this optimizer from others on the same communicator.
  std::uint64_t agree_on_identity() {
    const auto now = static_cast<std::uint64_t>(std::chrono::steady_clock::now().time_since_epoch().count());
    return gather(extend_hash(now, reinterpret_cast<std::uintptr_t>(this)))[0];
  }

  /// Whether no lower rank has the same value.
  bool is_first_with(std::uint64_t value) {
    const std::vector<std::uint64_t> all = gather(value);
    return static_cast<std::size_t>(std::find(all.begin(), all.end(), value) - all.begin()) == ranks_.rank();
  }

  int count_neighbours() {
    const Whereabouts here = Whereabouts::of_this_thread();
    return here.count_neighbours(gather(here));
  }

 private:
  template <class Value>
  std::vector<Value> gather(const Value& mine) {
    return gather_from_all(ranks_, mine, {.purpose = Purpose::Setup});
  }

  HostGather ranks_;
};

}  // namespace shardopt::detail
