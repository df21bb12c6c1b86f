#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include <shardopt/checkpoint.hpp>

#include "checks.hpp"
#include "temporary_folder.hpp"

namespace testing {

/// All of an optimizer's state that can be observed.
struct Snapshot {
  std::map<std::string, std::vector<Values>> tensors;  // masters, working weights and moments
  std::map<std::string, std::uint64_t> steps;
  float loss_scale = 0;
  bool operator==(const Snapshot&) const = default;
};

inline Snapshot snapshot_of(Optimizer& optimizer) {
  Snapshot result{.tensors = {}, .steps = {{"", optimizer.steps()}}, .loss_scale = optimizer.loss_scale()};
  for (const auto& [name, tensor] : optimizer.model().names()) {
    result.tensors[name] = {optimizer.read(tensor, Field::Master), optimizer.working_weights(tensor)};
    result.steps[name] = optimizer.steps(tensor);
    if (optimizer.model()[tensor].frozen) continue;
    for (const Field field : {Field::FirstMoment, Field::SecondMoment})
      result.tensors[name].push_back(optimizer.read(tensor, field));
  }
  return result;
}

/// Each element is a number of its own.
inline float distinct_value(TensorId tensor, std::size_t index) {
  return static_cast<float>(tensor.index * 4096 + index) / 64;
}

/// Gradients that depend on the step, the rank and the element. Odd tensors have none on odd steps.
inline StepResult train_step(Optimizer& optimizer, int step, int rank, bool overflows = false) {
  const auto pass = optimizer.begin_backward();
  for (std::size_t index = 0; const TensorSpec& spec : optimizer.model().tensors()) {
    const TensorId tensor{index++};
    if (spec.frozen || (tensor.index % 2 == 1 && step % 2 == 1)) continue;
    Values gradient(optimizer.model().elements(tensor));
    for (int element = 0; float& value : gradient)
      value = overflows ? HUGE_VALF : static_cast<float>((++element * (step + 2) + rank) % 17 - 8);
    pass->write(tensor, gradient);
  }
  pass->finish();
  return optimizer.step();
}

inline std::string read_file(const Path& path) {
  return (std::stringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}
inline void write_file(const Path& path, const std::string& bytes) { std::ofstream(path, std::ios::binary) << bytes; }

/// A safetensors file's entries and its data, read without the library.
inline std::pair<Json, std::string> split_safetensors(const Path& path) {
  const std::string bytes = read_file(path);
  std::uint64_t length = 0;
  bytes.copy(reinterpret_cast<char*>(&length), 8);
  Json header = Json::parse(bytes.substr(8, length));
  header.erase("__metadata__");
  return {header, bytes.substr(8 + length)};
}

/// Its tensors, which must be F32.
inline std::map<std::string, Values> read_safetensors(const Path& path) {
  const auto [header, data] = split_safetensors(path);
  std::map<std::string, Values> tensors;
  for (const auto& [name, entry] : header.items()) {
    const std::size_t begin = entry["data_offsets"][0], end = entry["data_offsets"][1];
    Values& values = tensors[name] = Values((end - begin) / 4);
    data.copy(reinterpret_cast<char*>(values.data()), end - begin, begin);
  }
  return tensors;
}

}  // namespace testing
