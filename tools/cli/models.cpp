#include "models.hpp"

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <vector>

#include <nlohmann/json.hpp>

#include <shardopt/checkpoint/archive.hpp>

namespace cli {
namespace {

using Layers = std::vector<std::vector<shardopt::Shape>>;

Layers transformer(std::size_t vocabulary, std::size_t context, std::size_t width, std::size_t blocks) {
  const shardopt::Shape row{width};
  Layers layers{{{vocabulary, width}, {context, width}}};
  layers.insert(layers.end(), blocks,
                {row,
                 row,
                 {width, 3 * width},
                 {3 * width},
                 {width, width},
                 row,  // norm and attention
                 row,
                 row,
                 {width, 4 * width},
                 {4 * width},
                 {4 * width, width},
                 row});  // norm and MLP
  layers.push_back({row, row});
  return layers;
}

Layers many_small_tensors() {
  Layers layers(50);
  for (std::size_t tensor = 0; tensor < 5000; ++tensor) layers[tensor / 100].push_back({1 + 37 * tensor % 2000});
  return layers;
}

Layers read_layers(const std::string& path) {
  if (!std::filesystem::is_regular_file(path)) {
    throw std::runtime_error("--model " + path + " is not " + kModelHelp);
  }
  try {
    const auto json = nlohmann::json::parse(std::ifstream(path));
    auto layers = json.get<Layers>();
    // The conversion would wrap a negative size and cut a fraction short.
    if (nlohmann::json(layers).dump() != json.dump())
      throw std::runtime_error("a size is not a whole number from 0 up");
    return layers;
  } catch (const std::exception& error) {
    throw std::runtime_error(path + " must list layers of shapes, like [[[8, 4], [4]], [[4]]]: " + error.what());
  }
}

// A published model does not say which tensors are trained, so these go by the conventions of transformers and PyTorch.

bool is_attention_mask(const shardopt::StoredTensor& tensor) {
  const shardopt::Shape& shape = tensor.shape;
  const bool is_causal_mask =
      tensor.name.ends_with(".bias") && shape.size() == 4 && shape == shardopt::Shape{1, 1, shape[3], shape[3]};
  return is_causal_mask || tensor.name.ends_with(".masked_bias");
}

bool is_buffer(const std::string& name) {
  return name.ends_with("running_mean") || name.ends_with("running_var") || name.ends_with("inv_freq");
}

bool is_floating_point(const std::string& dtype) { return dtype.starts_with("F") || dtype == "BF16"; }

/// Tensors whose names agree up to their first number, such as "h.3.", make a unit, and all others one more.
shardopt::Model read_stored_model(const shardopt::Path& path, std::vector<std::string>* omitted_tensors) {
  using shardopt::detail::Archive;
  const bool is_published = is_published_model(path);
  const Archive archive =
      is_published ? Archive::of_model(path) : Archive::of_checkpoint(shardopt::find_checkpoint(path));
  shardopt::Model model;
  std::map<std::string, shardopt::UnitId> units;
  for (const shardopt::StoredTensor& tensor : archive.manifest().tensors) {
    if (tensor.is_buffer) continue;  // the optimizer does not hold it
    if (is_published && (!is_floating_point(tensor.dtype) || is_attention_mask(tensor))) {
      if (omitted_tensors != nullptr) omitted_tensors->push_back(tensor.name);
      continue;
    }
    const std::size_t digit = tensor.name.find_first_of("0123456789");
    const std::string layer = digit == std::string::npos ? "" : tensor.name.substr(0, tensor.name.find('.', digit));
    model.add({.name = tensor.name,
               .shape = tensor.shape,
               .unit = units.emplace(layer, units.size()).first->second,
               .frozen = is_published ? is_buffer(tensor.name) : !tensor.has_moments,
               .keep_fp32 = tensor.keep_fp32});
  }
  return model;
}

Layers layers_named(const std::string& name) {
  if (name == "tiny") return transformer(256, 64, 64, 4);
  if (name == "gpt2") return transformer(50257, 1024, 768, 12);
  if (name == "gpt2-medium") return transformer(50257, 1024, 1024, 24);
  if (name == "gpt2-xl") return transformer(50257, 1024, 1600, 48);
  if (name == "1b") return transformer(50257, 1024, 1600, 30);
  if (name == "many") return many_small_tensors();
  return read_layers(name);
}

}  // namespace

bool is_published_model(const std::string& path) {
  if (!std::filesystem::is_directory(path)) return path.ends_with(".safetensors") || path.ends_with(".index.json");
  return shardopt::detail::Archive::find_model_file(path) && shardopt::list_checkpoints(path).empty() &&
         !std::filesystem::exists(shardopt::Path(path) / shardopt::Manifest::kFileName);
}

shardopt::Model make_model(const std::string& name, std::vector<std::string>* omitted_tensors) {
  if (std::filesystem::is_directory(name) || is_published_model(name)) return read_stored_model(name, omitted_tensors);
  shardopt::Model model;
  for (shardopt::UnitId unit = 0; const auto& layer : layers_named(name)) {
    for (const shardopt::Shape& shape : layer) {
      model.add({.name = "w" + std::to_string(model.tensors().size()), .shape = shape, .unit = unit});
    }
    ++unit;
  }
  return model;
}

nlohmann::ordered_json layers_of(const shardopt::Model& model) {
  Layers layers(model.unit_count());
  for (const shardopt::TensorSpec& spec : model.tensors()) layers[spec.unit].push_back(spec.shape);
  return layers;
}

std::string text_of(const nlohmann::ordered_json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void print_line(const nlohmann::ordered_json& line) { std::puts(text_of(line).c_str()); }

}  // namespace cli
