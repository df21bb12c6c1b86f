// shardopt's side of the comparisons with DeepSpeed and transformers. Each mode ends by saving into the folder RUN.
#include <cstdio>
#include <deque>
#include <exception>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include <shardopt/checkpoint.hpp>

namespace {

using namespace shardopt;
using Optimizer = PartitionedOptimizer<Stage::Three, Fp32>;

constexpr const char* kUsage =
    "usage: next_step step RANKS CHECKPOINT GRADIENTS RUN   one step; GRADIENTS is JSON: {name: [value, ...]}\n"
    "       next_step resave RANKS SOURCE TENSORS RUN       SOURCE is a model or a run; TENSORS is JSON: a list of\n"
    "           parameters {name, shape, aliases} and buffers {name, shape, dtype, bytes}\n";

Json read_json(const Path& path) { return Json::parse(std::ifstream(path)); }

void add_tensor(Model& model, const TensorSpec& spec, const std::vector<std::string>& aliases) {
  const TensorId tensor = model.add(spec);
  for (const std::string& alias : aliases) model.tie(alias, tensor);
}

// Every rank pushes the same gradients, so they are also the mean.
void take_step(int ranks, const Path& checkpoint, const Json& gradients, const Path& run) {
  const Manifest manifest = Manifest::read(checkpoint);
  Model model;
  for (const StoredTensor& tensor : manifest.tensors) {
    add_tensor(model,
               {.name = tensor.name, .shape = tensor.shape, .group = tensor.group, .frozen = !tensor.has_moments},
               tensor.aliases);
  }
  run_ranks(ranks, [&](auto& comm) {
    Optimizer optimizer(model, comm, {.groups = std::vector<Adam::Group>(manifest.groups.size())});
    load_checkpoint(optimizer, checkpoint);
    auto pass = optimizer.begin_backward();
    for (const auto& entry : gradients.items()) pass.push(entry.key(), entry.value().get<std::vector<float>>());
    pass.finish();
    if (!optimizer.step().applied()) throw std::runtime_error("the step was skipped");
    save_checkpoint(optimizer, run);
  });
}

// Loads a published model, or else a checkpoint, and saves it. Each rank has memory of its own for the buffers.
void load_and_save(int ranks, const Path& source, const Json& tensors, const Path& run) {
  Model model;
  for (const Json& tensor : tensors) {
    if (!tensor.contains("dtype"))
      add_tensor(model, {.name = tensor.at("name"), .shape = tensor.at("shape")}, tensor.at("aliases"));
  }
  run_ranks(ranks, [&](auto& comm) {
    std::deque<std::vector<std::byte>> storage;
    std::vector<ModelBuffer> buffers;
    for (const Json& tensor : tensors) {
      if (!tensor.contains("dtype")) continue;
      std::byte* const data = storage.emplace_back(tensor.at("bytes").get<std::size_t>()).data();
      buffers.push_back({tensor.at("name"), tensor.at("shape"), tensor.at("dtype"), data});
    }
    Optimizer optimizer(model, comm);
    optimizer.set_model_buffers(buffers);
    list_checkpoints(source).empty() ? load_pretrained(optimizer, source) : load_checkpoint(optimizer, source);
    save_checkpoint(optimizer, run);
  });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() != 5 || (words[0] != "step" && words[0] != "resave")) {
    std::fputs(kUsage, stderr);
    return 2;
  }
  (words[0] == "step" ? take_step : load_and_save)(std::stoi(words[1]), words[2], read_json(words[3]), words[4]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
