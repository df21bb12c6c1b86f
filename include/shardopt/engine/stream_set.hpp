#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include <shardopt/engine/resources.hpp>

namespace shardopt::detail {

/// The user's streams that may be working on some memory, each counted as often as it was added.
class StreamSet {
 public:
  StreamSet() { entries_.reserve(kUsual); }

  void add(Stream stream) {
    const auto found = find(stream);
    ++(found != entries_.end() ? *found : entries_.emplace_back(Entry{stream, 0})).count;
  }
  void remove(Stream stream) {
    if (const auto found = find(stream); --found->count == 0) entries_.erase(found);
  }
  void clear() { entries_.clear(); }

  void check_streams(Backend& backend) const {
    for (const Entry& entry : entries_) backend.check_stream(entry.stream);
  }
  void extend(const Fence& fence) const {
    for (const Entry& entry : entries_) fence.extend_to(entry.stream);
  }
  void hold(const Fence& fence) const {
    for (const Entry& entry : entries_) fence.hold(entry.stream);
  }

 private:
  static constexpr std::size_t kUsual = 8;

  struct Entry {
    Stream stream;
    std::size_t count;
  };

  std::vector<Entry>::iterator find(Stream stream) {
    return std::find_if(entries_.begin(), entries_.end(), [&](const Entry& entry) { return entry.stream == stream; });
  }

  std::vector<Entry> entries_;
};

}  // namespace shardopt::detail
