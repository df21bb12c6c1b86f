#pragma once

// Carries in-place edits of parameters into the optimizer's masters.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <torch/types.h>

#include <shardopt/adapters/any_optimizer.hpp>

namespace shardopt::detail {

/// Collective. Only elements whose weight no longer rounds from its master take the weight's value, so that clamping a
/// parameter at every step leaves the others their fp32 precision.
inline void copy_edits_to_masters(AnyOptimizer& optimizer, TensorId tensor, const torch::Tensor& parameter,
                                  Stream stream) {
  std::vector<float> values = optimizer.read(tensor, Field::Master);
  torch::Tensor masters = torch::from_blob(values.data(), {parameter.numel()});
  const torch::Tensor weights = parameter.detach().reshape({-1}).to(torch::kCPU, torch::kFloat);
  const torch::Tensor rounded = masters.to(parameter.scalar_type()).to(torch::kFloat);
  // By distance, since split masters round ties the other way.
  masters.copy_(torch::where((weights - masters).abs() <= (rounded - masters).abs(), masters, weights));
  optimizer.write(tensor, Field::Master, values, stream);
}

}  // namespace shardopt::detail
