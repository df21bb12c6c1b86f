#pragma once

// What ranks compare when they construct an optimizer.

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <shardopt/engine/configuration.hpp>

namespace shardopt::detail {

/// Something that all ranks must agree on.
struct Fact {
  std::string subject;
  std::string value;
};

/// A count comes before the things that it counts, so the first facts that differ have the same subject.
class Facts {
 public:
  [[gnu::noinline]] Facts& add(Words subject, Words value) {
    list_.push_back({join(subject), join(value)});
    return *this;
  }

  [[nodiscard]] const std::vector<Fact>& list() const { return list_; }

  static Facts of(const Model& model) {
    Facts facts;
    facts.add({"the number of tensors"}, {model.tensors().size()});
    for (std::size_t index = 0; const TensorSpec& spec : model.tensors()) {
      const std::string name = quote(spec.name);
      facts.add({"tensor ", index++}, {name}).add({name}, {to_string(spec.shape)});
      facts.add({name}, {spec.frozen ? "frozen" : "trainable", spec.keep_fp32 ? " as fp32" : "", " (",
                         model.is_resident(spec.unit) ? "resident unit " : "unit ", spec.unit, ", group ", spec.group,
                         ", contributions ", spec.contributions, spec.counts_in_norm ? ")" : ", outside the norm)"});
    }
    facts.add({"the number of names"}, {model.names().size()});
    for (const auto& [name, tensor] : model.names()) {
      if (name != model[tensor].name) facts.add({"an alias"}, {"\"", name, "\" for tensor ", tensor.index});
    }
    return facts;
  }

  static Facts of(const Configuration& configuration) {
    const Sharding& sharding = configuration.sharding;
    const LayoutOptions& layout = sharding.layout;
    Facts facts;
    facts.add({"the weight format"}, {name_of(layout.formats.weight)})
        .add({"the gradient format"}, {name_of(layout.formats.gradient)})
        .add({"the master format"}, {layout.formats.splits_masters ? "split" : "fp32"})
        .add({"the moment format"}, {name_of(layout.formats.moment)})
        .add({"the rule"}, {configuration.rule})
        .add({"the offload policy"},
             {name_of(sharding.offload), sharding.updates_on_host() ? " (updated by the host)" : ""})
        .add({"schedule"}, {sharding.schedule == Schedule::EveryPass ? "EveryPass" : "OncePerStep"})
        .add({"bucket_elements"}, {layout.bucket_elements ? Word(*layout.bucket_elements) : "unset"})
        .add({"the size of the verdict's communicator"}, {sharding.verdict_ranks})
        .add({"the number of groups"}, {sharding.group_count})
        .add_settings(sharding.settings())
        .add_verdict(configuration);
    for (GroupId id = 0; const GroupSettings& group : configuration.groups)
      facts.add_settings(group.all(), join({" of group ", id++}));
    return facts;
  }

  /// What even ranks with different parts of a model must agree on.
  Facts& add_verdict(const Configuration& configuration) {
    return add({"max_gradient_norm"},
               {configuration.max_gradient_norm ? Word(*configuration.max_gradient_norm) : "unset"})
        .add({"the loss"}, {configuration.sharding.layout.formats.scales_loss() ? "scaled" : "not scaled"})
        .add_settings(configuration.verdict_settings());
  }

 private:
  Facts& add_settings(std::span<const Setting> settings, std::string_view suffix = "") {
    for (const Setting& setting : settings) add({setting.name, suffix}, {setting.value});
    return *this;
  }

  std::vector<Fact> list_;
};

}  // namespace shardopt::detail
