#pragma once

#include <algorithm>
#include <concepts>
#include <optional>
#include <string_view>

#include <shardopt/kernels/rules/adam.hpp>
#include <shardopt/kernels/rules/rule.hpp>

namespace shardopt {

/// The settings of every built-in rule. One that is unset keeps its value, which at first is the rule's default, and
/// one that the rule lacks is an error.
struct AnyGroup {
  std::optional<double> lr{}, beta1{}, beta2{}, eps{}, weight_decay{};
  std::optional<Decay> decay{};
  std::optional<double> momentum{}, dampening{};
  std::optional<bool> nesterov{};

  template <class Visitor>
  void for_each(const Visitor& visit) {
    visit("lr", lr), visit("beta1", beta1), visit("beta2", beta2), visit("eps", eps),
        visit("weight_decay", weight_decay);
    visit("decay", decay), visit("momentum", momentum), visit("dampening", dampening), visit("nesterov", nesterov);
  }

  /// For settings that come from a configuration.
  AnyGroup& set(std::string_view name, double value) {
    bool is_known = false;
    for_each([&]<class T>(std::string_view own, std::optional<T>& field) {
      if (own != name) return;
      if (!std::same_as<T, double> && value != 0 && value != 1)
        throw ConfigError({name, " is ", value, ", but must be 0 or 1"});
      field = static_cast<T>(value);
      is_known = true;
    });
    if (!is_known) throw ConfigError({"no rule has a setting named ", detail::quote(name)});
    return *this;
  }

  /// Returns `settings`, of the rule named `rule`, with those that are set here replaced.
  [[nodiscard]] detail::GroupSettings apply_to(detail::GroupSettings settings, std::string_view rule) const {
    AnyGroup(*this).for_each([&](std::string_view name, const auto& field) {
      if (!field) return;
      const auto found = std::find_if(settings.all().begin(), settings.all().end(),
                                      [&](const Setting& each) { return each.name == name; });
      if (found == settings.all().end()) throw ConfigError({"the rule ", rule, " has no setting ", name});
      found->value = static_cast<double>(*field);
    });
    return settings;
  }

  static AnyGroup of(const detail::GroupSettings& settings) {
    AnyGroup group;
    for (const Setting& setting : settings.all()) group.set(setting.name, setting.value);
    return group;
  }
};

}  // namespace shardopt
