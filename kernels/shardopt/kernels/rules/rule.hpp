#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

#include <shardopt/core/setting.hpp>
#include <shardopt/kernels/lanes/lane.hpp>
#include <shardopt/kernels/lanes/scalar.hpp>

namespace shardopt {

namespace detail {

struct IgnoreSettings {
  template <class... Arguments>
  void operator()(Arguments&&...) const {}
};

}  // namespace detail

/// An update rule. An instance holds the coefficients of one tensor for one step: the verdict makes it from the
/// tensor's group and step count, and the update applies it to each lane of elements.
///
/// `settings` calls `visit(name, field)` or `visit(name, field, at_least, below)` for every field of a group. That one
/// list checks a group, compares it between ranks, and saves and loads it.
template <class R>
concept UpdateRule = std::is_trivially_copyable_v<R> && std::is_trivially_copyable_v<typename R::Group> &&
    requires(const R rule, typename R::Group group, std::uint64_t step, kernels::ScalarLane lane) {
  { R::kName } -> std::convertible_to<std::string_view>;
  { R::kMoments } -> std::convertible_to<std::size_t>;
  R::settings(group, detail::IgnoreSettings{});
  { R::for_step(group, step) } -> std::same_as<R>;
  rule(lane, &lane, lane);  // weight, moments, gradient
};

namespace detail {

/// A group as named numbers. It allocates nothing, as groups change at every step.
class GroupSettings {
 public:
  template <class Rule>
  static GroupSettings of(typename Rule::Group group) {
    GroupSettings result;
    Rule::settings(group, [&](std::string_view name, auto& field, auto... bounds) {
      result.settings_.at(result.count_++) = {name, static_cast<double>(field), static_cast<double>(bounds)...};
    });
    return result;
  }

  template <class Rule>
  [[nodiscard]] typename Rule::Group as_group() const {
    typename Rule::Group group{};
    Rule::settings(group, [next = settings_.begin()]<class T>(std::string_view, T& field, auto...) mutable {
      field = static_cast<T>(next++->value);
    });
    return group;
  }

  [[nodiscard]] std::span<Setting> all() { return std::span(settings_).first(count_); }
  [[nodiscard]] std::span<const Setting> all() const { return std::span(settings_).first(count_); }

  void check(std::size_t group) const {
    for (const Setting& setting : all()) {
      if (!setting.is_valid()) setting.check(join({"in group ", group, ", "}));
    }
  }

 private:
  std::array<Setting, 16> settings_{};
  std::size_t count_ = 0;
};

}  // namespace detail
}  // namespace shardopt
