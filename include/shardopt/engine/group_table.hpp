#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include <shardopt/core/hash.hpp>
#include <shardopt/engine/configuration.hpp>

namespace shardopt::detail {

/// The groups' hyperparameters as the next step will use them.
class GroupTable {
 public:
  explicit GroupTable(const Configuration& configuration)
      : rule_(configuration.rule),
        encode_(configuration.encode_group),
        group_bytes_(configuration.sharding.group_bytes),
        groups_(configuration.groups) {}

  [[nodiscard]] std::string_view rule() const { return rule_; }

  [[nodiscard]] const GroupSettings& get(GroupId group) const {
    check(group);
    return groups_[group];
  }

  void set(GroupId group, const GroupSettings& values) {
    check(group);
    values.check(group);
    groups_[group] = values;
  }

  /// Writes the groups as the rule's kernels read them.
  void encode(std::byte* to) const {
    for (std::size_t group = 0; group < groups_.size(); ++group) encode_(groups_[group], to + group * group_bytes_);
  }

  [[nodiscard]] std::uint64_t hash() const {
    std::uint64_t hash = 0;
    for (const GroupSettings& group : groups_) {
      for (const Setting& setting : group.all()) hash = extend_hash(hash, std::bit_cast<std::uint64_t>(setting.value));
    }
    return hash;
  }

 private:
  void check(GroupId group) const {
    if (group >= groups_.size()) throw UsageError({"there is no group ", group, ": the options list ", groups_.size()});
  }

  std::string_view rule_;
  void (*encode_)(const GroupSettings&, std::byte*);
  std::size_t group_bytes_;
  std::vector<GroupSettings> groups_;
};

}  // namespace shardopt::detail
