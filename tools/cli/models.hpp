#pragma once

#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include <shardopt/partition/model.hpp>

namespace cli {

inline constexpr const char* kModelHelp =
    "tiny, gpt2, gpt2-medium, gpt2-xl, 1b, many, a JSON file of layers of shapes, a safetensors model, or a checkpoint";

/// `omitted_tensors` gets the names of a published model's attention masks and integer tensors, which are left out.
shardopt::Model make_model(const std::string& name, std::vector<std::string>* omitted_tensors = nullptr);

/// Whether `path` names a safetensors model, as opposed to a checkpoint or a run.
bool is_published_model(const std::string& path);

/// As a JSON file of layers of shapes has them.
nlohmann::ordered_json layers_of(const shardopt::Model& model);

/// On one line. Bytes that are not UTF-8 are replaced.
std::string text_of(const nlohmann::ordered_json& value);
void print_line(const nlohmann::ordered_json& line);

}  // namespace cli
