#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include <shardopt/partition/model.hpp>

namespace shardopt::detail {

inline Format format_of(const torch::Tensor& tensor, const std::string& name) {
  if (tensor.scalar_type() == torch::kFloat) return Format::Fp32;
  if (tensor.scalar_type() == torch::kBFloat16) return Format::Bf16;
  if (tensor.scalar_type() == torch::kHalf) return Format::Fp16;
  throw ConfigError({"parameter ", quote(name), " is ", c10::toString(tensor.scalar_type()),
                     ", but must be Float, BFloat16 or Half"});
}

/// A module's parameters as a Model. Unit 0 is all that belongs to no single block, and each block is a unit after it.
/// With no blocks, each parameter is a unit.
struct TorchModel {
  Model model;
  std::vector<torch::Tensor> parameters;  ///< by TensorId
  Format format = Format::Fp32;

  TorchModel(const torch::nn::Module& module, const std::vector<std::shared_ptr<torch::nn::Module>>& blocks,
             const std::function<GroupId(const std::string&, const torch::Tensor&)>& group_of,
             const std::function<std::uint32_t(const std::string&)>& get_contributions) {
    const auto named = module.named_parameters();
    std::map<const void*, std::size_t> names;  // how many lead to a parameter
    for (const auto& item : named) {
      ++names[item.value().unsafeGetTensorImpl()];
      const Format own = format_of(item.value(), item.key());
      if (own != Format::Fp32 && format != Format::Fp32 && own != format)
        throw ConfigError({"the module mixes BFloat16 and Half"});
      if (own != Format::Fp32) format = own;
    }
    const std::map<const void*, UnitId> units = units_of(blocks, names);
    std::map<const void*, TensorId> ids;
    for (const auto& item : named) {
      const torch::Tensor& parameter = item.value();
      const void* key = parameter.unsafeGetTensorImpl();
      if (ids.contains(key)) {
        model.tie(item.key(), ids[key]);
        continue;
      }
      ids[key] = model.add({.name = item.key(),
                            .shape = Shape(parameter.sizes().begin(), parameter.sizes().end()),
                            .unit = blocks.empty()        ? parameters.size()
                                    : units.contains(key) ? units.at(key)
                                                          : 0,
                            .group = group_of ? group_of(item.key(), parameter) : 0,
                            .frozen = !parameter.requires_grad(),
                            .keep_fp32 = format_of(parameter, item.key()) != format,
                            .contributions = get_contributions ? get_contributions(item.key()) : 1});
      parameters.push_back(parameter);
    }
    if (parameters.empty()) throw ConfigError({"the module has no parameters"});
    check_storage_is_not_shared();
    if (!blocks.empty()) model.keep_resident(0);
  }

 private:
  // A parameter is a block's only if all of its names lead through that block.
  static std::map<const void*, UnitId> units_of(const std::vector<std::shared_ptr<torch::nn::Module>>& blocks,
                                                const std::map<const void*, std::size_t>& names) {
    std::map<const void*, UnitId> units;
    for (UnitId unit = 1; unit <= blocks.size(); ++unit) {
      std::map<const void*, std::size_t> inside;
      for (const torch::Tensor& parameter : blocks[unit - 1]->parameters()) ++inside[parameter.unsafeGetTensorImpl()];
      for (const auto& [key, count] : inside) {
        if (!names.contains(key)) throw ConfigError({"block ", unit - 1, " is not part of the module"});
        if (count == names.at(key) && !units.emplace(key, unit).second)
          throw ConfigError({"block ", unit - 1, " overlaps another"});
      }
    }
    return units;
  }

  // Each would get memory of its own, which would undo such a tie in silence.
  void check_storage_is_not_shared() const {
    std::map<const void*, std::size_t> owners;
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      if (parameters[index].numel() == 0) continue;
      const auto [owner, is_first] = owners.emplace(parameters[index].const_data_ptr(), index);
      if (is_first) continue;
      throw ConfigError({"parameters ", quote(model.tensors()[owner->second].name), " and ",
                         quote(model.tensors()[index].name),
                         " share memory but are two tensors; to tie them, register or use one tensor in both places"});
    }
  }
};

}  // namespace shardopt::detail
