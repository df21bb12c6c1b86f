#pragma once

#include <algorithm>
#include <vector>

#include <shardopt/shardopt.hpp>

#include "gpt.hpp"

namespace gpt {

/// The network computes in fp32, as CPUs do best. This shows it one layer's tensors: fp32 ones in place, and 16-bit
/// ones through a widened copy.
template <class Value>
class Staging {
 public:
  /// Tensors are looked up by their names in `model`, so the optimizer may hold just a part of it.
  explicit Staging(const shardopt::Model& model) : model_(model), table_(model.tensors().size()) {}

  /// `tensors` is a lease or a unit's gradients.
  template <class Tensors>
  std::span<Value* const> widen(const Layer& layer, const Tensors& tensors) {
    copies_.resize(std::max(copies_.size(), layer.tensors.size()));
    for (std::size_t index = 0; const shardopt::TensorId tensor : layer.tensors) {
      const auto values = tensors[model_[tensor].name];
      std::vector<float>& copy = copies_[index++];
      if (values.format == shardopt::Format::Fp32) {
        table_[tensor.index] = values.template as<float>();
        continue;
      }
      values.visit([&](auto typed) { copy.assign(typed.begin(), typed.end()); });
      table_[tensor.index] = copy.data();
    }
    return table_;
  }

  /// Writes the widened copies back.
  void narrow(const Layer& layer, const shardopt::UnitGradients<shardopt::AnyElement>& gradients) const {
    for (std::size_t index = 0; const shardopt::TensorId tensor : layer.tensors) {
      const std::vector<float>& copy = copies_[index++];
      const shardopt::Elements values = gradients[model_[tensor].name];
      if (values.format == shardopt::Format::Fp32) continue;
      values.visit([&]<class T>(std::span<T> typed) {
        std::transform(copy.begin(), copy.end(), typed.begin(), [](float value) { return T(value); });
      });
    }
  }

 private:
  const shardopt::Model& model_;
  std::vector<Value*> table_;
  std::vector<std::vector<float>> copies_;
};

}  // namespace gpt
