#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "rig.hpp"

namespace testing {

using Doubles = std::vector<double>;

/// Adam and AdamW with clip_grad_norm_, as PyTorch documents them: one process, double precision.
struct Reference {
  struct Tensor {
    Doubles weights, first_moment, second_moment;
    GroupId group = 0;
    std::uint64_t steps = 0;
  };

  std::vector<Tensor> tensors;

  Reference(const Model& model, const Fill& fill) {
    for (const TensorSpec& spec : model.tensors()) {
      const TensorId id{tensors.size()};
      const Doubles zeros(model.elements(id));
      Tensor& tensor = tensors.emplace_back(Tensor{zeros, zeros, zeros, spec.group});
      for (std::size_t index = 0; index < zeros.size(); ++index) tensor.weights[index] = fill(id, index);
    }
  }

  /// Takes each tensor's mean gradient, if it has one, and returns the norm.
  double step(const std::vector<std::optional<Doubles>>& gradients, const AdamOptions& options) {
    double squares = 0;
    for (const auto& gradient : gradients) {
      for (const double value : gradient.value_or(Doubles{})) squares += value * value;
    }
    const double norm = std::sqrt(squares);
    const double clip = options.max_gradient_norm ? std::min(1.0, *options.max_gradient_norm / (norm + 1e-6)) : 1.0;
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      if (gradients[index]) update(tensors[index], *gradients[index], clip, options.groups[tensors[index].group]);
    }
    return norm;
  }

 private:
  static void update(Tensor& tensor, const Doubles& gradient, double clip, const Adam::Group& group) {
    const auto step = static_cast<double>(++tensor.steps);
    for (std::size_t index = 0; index < gradient.size(); ++index) {
      double& weight = tensor.weights[index];
      double& m = tensor.first_moment[index];
      double& v = tensor.second_moment[index];
      double g = gradient[index] * clip;
      if (group.decay == Decay::L2) g += group.weight_decay * weight;
      if (group.decay == Decay::Decoupled) weight *= 1 - group.lr * group.weight_decay;
      m = group.beta1 * m + (1 - group.beta1) * g;
      v = group.beta2 * v + (1 - group.beta2) * g * g;
      weight -= group.lr * m / (1 - std::pow(group.beta1, step)) /
                (std::sqrt(v / (1 - std::pow(group.beta2, step))) + group.eps);
    }
  }
};

/// The largest difference, as a share of the largest expected magnitude.
inline double relative_error(const Values& found, const Doubles& expected) {
  if (found.size() != expected.size()) return HUGE_VAL;
  double largest = 0;
  double error = 0;
  for (std::size_t index = 0; index < found.size(); ++index) {
    if (!std::isfinite(found[index])) return HUGE_VAL;
    largest = std::max(largest, std::abs(expected[index]));
    error = std::max(error, std::abs(static_cast<double>(found[index]) - expected[index]));
  }
  return error == 0 ? 0 : error / largest;
}

}  // namespace testing
