#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <shardopt/checkpoint/manifest.hpp>

namespace shardopt {

/// What may differ between the model and the file. A tensor that is left out keeps the state that it has.
struct Tolerance {
  bool missing = false;     ///< in the model, but not in the file
  bool unexpected = false;  ///< in the file, but not in the model
  bool misshapen = false;
};

struct Differences {
  std::vector<std::string> missing{}, unexpected{}, misshapen{};
  std::vector<std::string> tied{};  ///< stored apart with equal weights, but one tensor in the model
};

/// Gives the model's name for one in the file, or an empty string to ignore the tensor.
using Rename = std::function<std::string(const std::string&)>;

namespace detail {

/// Pairs a model's tensors with stored ones, by any of their names.
class Matching {
 public:
  /// A stored tensor that is not loaded, because another one fills the same tensor of the model.
  struct TiedCopy {
    std::size_t stored_index;
    TensorId tensor;
  };

  /// The file need only have the first `required_count` of the model's tensors.
  Matching(const Model& model, const std::vector<StoredTensor>& stored, const Rename& rename,
           std::size_t required_count)
      : model_(model), stored_(stored), sources_(model.tensors().size()), is_named_(sources_.size()) {
    for (std::size_t index = 0; index < stored.size(); ++index) {
      std::vector<std::string> names = stored[index].aliases;
      names.push_back(stored[index].name);
      bool is_expected = false;
      for (const std::string& name : names)
        is_expected = pair(rename ? rename(name) : name, stored[index], index) || is_expected;
      if (!is_expected) differences_.unexpected.push_back(stored[index].name);
    }
    for (std::size_t index = 0; index < sources_.size(); ++index) {
      if (is_named_[index]) continue;
      differences_.missing.push_back(model.tensors()[index].name);
      if (index < required_count) missing_required_.push_back(model.tensors()[index].name);
    }
  }

  [[nodiscard]] const Differences& differences() const { return differences_; }
  [[nodiscard]] const std::vector<TiedCopy>& get_tied_copies() const { return tied_copies_; }

  /// The stored tensor that fills one of the model's.
  [[nodiscard]] std::optional<std::size_t> source(TensorId tensor) const { return sources_[tensor.index]; }

  void check(const Path& path, const Tolerance& allowed) const {
    std::string problems;
    const auto list = [&](bool is_allowed, const char* kind, const std::vector<std::string>& names) {
      if (is_allowed || names.empty()) return;
      problems += join({"\n  ", names.size(), " ", kind, ":"});
      for (const std::string& name : names) problems += " " + name;
    };
    list(allowed.missing, "missing", missing_required_);
    list(allowed.unexpected, "unexpected", differences_.unexpected);
    list(allowed.misshapen, "misshapen", shapes_);
    if (!problems.empty()) throw CheckpointError({path.string(), " does not fit the model:", problems});
  }

 private:
  bool pair(const std::string& name, const StoredTensor& stored, std::size_t index) {
    const auto found = model_.names().find(name);
    if (found == model_.names().end()) return name.empty();
    if (const auto first = stored_as_.emplace(name, index).first; first->second != index) {
      throw CheckpointError(
          {quote(stored_[first->second].name), " and ", quote(stored.name), " are both renamed to ", quote(name)});
    }
    const TensorSpec& spec = model_[found->second];
    std::optional<std::size_t>& source = sources_[found->second.index];
    is_named_[found->second.index] = true;
    if (spec.shape != stored.shape) {
      differences_.misshapen.push_back(name);
      shapes_.push_back(join({name, " (", to_string(stored.shape), " there, ", to_string(spec.shape), " here)"}));
    } else if (source.value_or(index) == index) {
      source = index;
    } else {
      const std::size_t copy = name == spec.name ? *std::exchange(source, index) : index;
      differences_.tied.push_back(stored_[copy].name);
      tied_copies_.push_back({copy, found->second});
    }
    return true;
  }

  const Model& model_;
  const std::vector<StoredTensor>& stored_;
  std::map<std::string, std::size_t> stored_as_;
  std::vector<std::optional<std::size_t>> sources_;
  std::vector<bool> is_named_;
  Differences differences_;
  std::vector<TiedCopy> tied_copies_;
  std::vector<std::string> missing_required_, shapes_;
};

}  // namespace detail
}  // namespace shardopt
