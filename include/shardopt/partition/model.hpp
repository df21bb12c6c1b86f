#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <shardopt/core/errors.hpp>
#include <shardopt/core/formats.hpp>
#include <shardopt/core/utf8.hpp>

namespace shardopt {

/// Tensors are numbered from 0 in the order in which they were added.
struct TensorId {
  std::size_t index = 0;
  bool operator==(const TensorId&) const = default;
};

/// A unit is what is gathered and reduced together, usually a layer. Number units in forward order.
using UnitId = std::size_t;
using GroupId = std::size_t;
using Shape = std::vector<std::size_t>;

struct TensorSpec {
  std::string name{};
  Shape shape{};  ///< empty for a scalar
  UnitId unit = 0;
  GroupId group = 0;
  bool frozen = false;              ///< has no gradient, master or moments
  bool keep_fp32 = false;           ///< its weights and gradients are fp32 in a 16-bit model too
  std::uint32_t contributions = 1;  ///< how many pushes complete its gradient in one pass
  bool counts_in_norm = true;       ///< false for all but one copy of a tensor that several parts of a model hold
};

inline std::string to_string(const Shape& shape) {
  std::string text;
  for (const std::size_t extent : shape) text += detail::join({text.empty() ? "" : ", ", extent});
  return "[" + text + "]";
}

namespace detail {

inline constexpr std::size_t kMaxElements = std::size_t{1} << 42;  // what the exact norm has room for

/// Nothing if there are more than kMaxElements.
inline std::optional<std::size_t> count_elements(const Shape& shape) {
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return 0;
  std::size_t elements = 1;
  for (const std::size_t extent : shape) {
    if (__builtin_mul_overflow(elements, extent, &elements) || elements > kMaxElements) return std::nullopt;
  }
  return elements;
}

/// Throws unless the user reads or writes a tensor's elements in the format that they have.
inline void check_format(const TensorSpec& spec, std::string_view subject, Format actual, Format used) {
  if (actual == used) return;
  throw UsageError(
      {"tensor ", quote(spec.name), "'s ", subject, " ", name_of(actual), ", but used as ", name_of(used)});
}

}  // namespace detail

/// The names and shapes of a model's tensors. It holds no values.
class Model {
 public:
  static constexpr std::size_t kMaxElements = detail::kMaxElements;
  static constexpr std::size_t kMaxUnits = std::size_t{1} << 20;

  TensorId add(TensorSpec spec) {
    check_new_name(spec.name);
    check_unit_number(spec.unit);
    if (spec.contributions == 0) {
      throw ConfigError({"tensor ", detail::quote(spec.name), " declares 0 contributions; freeze it instead"});
    }
    const std::size_t elements = count_elements(spec);
    const TensorId id{specs_.size()};
    ids_.emplace(spec.name, id);
    elements_.push_back(elements);
    total_elements_ += elements;
    resident_.resize(std::max(resident_.size(), spec.unit + 1));
    specs_.push_back(std::move(spec));
    return id;
  }

  /// Gives `tensor` a second name. It stays one tensor, in its own unit, with one gradient and one state.
  TensorId tie(std::string alias, TensorId tensor) {
    check(tensor);
    check_new_name(alias);
    ids_.emplace(std::move(alias), tensor);
    return tensor;
  }

  /// Keeps the unit's weights whole on every rank at stage 3, so that a lease on it never communicates.
  void keep_resident(UnitId unit) {
    check_unit(unit);
    resident_[unit] = true;
  }

  [[nodiscard]] TensorId find(std::string_view name) const {
    const auto found = ids_.find(name);
    if (found == ids_.end()) throw UsageError({"the model has no tensor named ", detail::quote(name)});
    return found->second;
  }

  [[nodiscard]] const TensorSpec& operator[](TensorId tensor) const {
    check(tensor);
    return specs_[tensor.index];
  }

  [[nodiscard]] std::size_t elements(TensorId tensor) const {
    check(tensor);
    return elements_[tensor.index];
  }

  [[nodiscard]] std::span<const TensorSpec> tensors() const { return specs_; }
  /// Every name, aliases included, in alphabetical order.
  [[nodiscard]] const std::map<std::string, TensorId, std::less<>>& names() const { return ids_; }
  [[nodiscard]] std::size_t total_elements() const { return total_elements_; }
  [[nodiscard]] std::size_t unit_count() const { return resident_.size(); }
  [[nodiscard]] bool is_resident(UnitId unit) const {
    check_unit(unit);
    return resident_[unit];
  }

  void check(TensorId tensor) const {
    if (tensor.index < specs_.size()) return;
    throw UsageError({"there is no tensor ", tensor.index, ": the model has ", specs_.size()});
  }

  void check_unit(UnitId unit) const {
    if (unit >= unit_count()) throw UsageError({"there is no unit ", unit, ": the model has ", unit_count()});
  }

  /// Throws unless `count` values are one for each element of `tensor`.
  void check_elements(TensorId tensor, std::size_t count) const {
    if (count == elements(tensor)) return;
    const TensorSpec& spec = specs_[tensor.index];
    throw UsageError({"tensor ", detail::quote(spec.name), " of shape ", to_string(spec.shape), " has ",
                      elements(tensor), " elements, but was given ", count});
  }

  /// Throws unless `tensor` belongs to `unit`.
  void check_member(TensorId tensor, UnitId unit) const {
    const TensorSpec& spec = (*this)[tensor];
    if (spec.unit == unit) return;
    throw UsageError({"tensor ", detail::quote(spec.name), " belongs to unit ", spec.unit, ", not to unit ", unit});
  }

 private:
  void check_new_name(const std::string& name) const {
    if (name.empty()) throw ConfigError({"a tensor needs a name"});
    // Safetensors cannot store these names, and the first save may be hours away.
    if (name == "__metadata__") throw ConfigError({"safetensors reserves the tensor name ", detail::quote(name)});
    if (!detail::is_valid_utf8(name)) throw ConfigError({"the tensor name ", detail::quote(name), " is not UTF-8"});
    if (ids_.contains(name)) throw ConfigError({"the model already has a tensor named ", detail::quote(name)});
  }

  static void check_unit_number(UnitId unit) {
    if (unit >= kMaxUnits) throw ConfigError({"unit ", unit, " is past the limit of ", kMaxUnits, " units"});
  }

  [[nodiscard]] std::size_t count_elements(const TensorSpec& spec) const {
    const std::size_t elements = detail::count_elements(spec.shape).value_or(SIZE_MAX);
    if (elements > kMaxElements - total_elements_) {
      throw ConfigError({"tensor ", detail::quote(spec.name), " of shape ", to_string(spec.shape),
                         " takes the model past the limit of ", kMaxElements, " elements"});
    }
    return elements;
  }

  std::vector<TensorSpec> specs_;
  std::vector<std::size_t> elements_;
  std::map<std::string, TensorId, std::less<>> ids_;
  std::vector<bool> resident_;
  std::size_t total_elements_ = 0;
};

/// A tensor by its id or by any of its names.
class TensorKey {
 public:
  TensorKey(TensorId id) : id_(id) {}
  TensorKey(std::string_view name) : name_(name) {}
  TensorKey(const char* name) : name_(name) {}
  TensorKey(const std::string& name) : name_(name) {}

  [[nodiscard]] TensorId in(const Model& model) const { return id_ ? *id_ : model.find(name_); }

 private:
  std::optional<TensorId> id_;
  std::string_view name_;
};

}  // namespace shardopt
