#include <cmath>
#include <cstdio>
#include <vector>

#include <nlohmann/json.hpp>

#include <shardopt/adapters/any_optimizer.hpp>

#include "commands.hpp"

namespace cli {
namespace {

using namespace shardopt;

Model model_of_equal_layers(std::size_t parameters, std::size_t layers) {
  Model model;
  for (UnitId unit = 0; unit < layers; ++unit) {
    model.add({.name = std::to_string(unit), .shape = {(parameters + unit) / layers}, .unit = unit});
  }
  return model;
}

nlohmann::ordered_json row_for(const Strategy& strategy, const MemoryPlan& plan) {
  return {{"stage", strategy.stage},
          {"precision", name_of(strategy.formats)},
          {"offload", name_of(strategy.offload)},
          {"device", plan.device()},
          {"pinned", plan.pinned},
          {"host", plan.host},
          {"disk", plan.disk},
          {"sent_to_ranks", plan.traffic.to_ranks},
          {"over_host_link", plan.traffic.over_host_link},
          {"disk_io", plan.traffic.disk},
          {"device_parts",
           {{"weights", plan.weights},
            {"masters", plan.masters},
            {"moments", plan.moments},
            {"gradient_shard", plan.gradient_shard},
            {"gradient_buffers", plan.gradient_buffers},
            {"lease_buffers", plan.lease_buffers},
            {"receive_buffer", plan.receive_buffer},
            {"offload_buffers", plan.offload_buffers},
            {"bookkeeping", plan.bookkeeping}}}};
}

void print_table(const nlohmann::ordered_json& rows) {
  std::printf("%28s%-36s%s\n", "", "    GB per rank", "    GB per rank and step");
  std::printf("%-6s%-14s%-8s%9s%9s%9s%9s%9s%9s%9s\n", "stage", "precision", "offload", "device", "pinned", "host",
              "disk", "network", "PCIe", "disk");
  for (const auto& row : rows) {
    std::printf("%-6d%-14s%-8s", row["stage"].get<int>(), row["precision"].get<std::string>().c_str(),
                row["offload"].get<std::string>().c_str());
    for (const char* column : {"device", "pinned", "host", "disk", "sent_to_ranks", "over_host_link", "disk_io"})
      std::printf("%9.2f", row[column].get<double>() / 1e9);
    std::puts("");
  }
}

}  // namespace

void plan(const Request& request) {
  std::vector<std::string> omitted_tensors;
  const Model model =
      request.parameters > 0
          ? model_of_equal_layers(static_cast<std::size_t>(std::llround(request.parameters)), request.layers)
          : make_model(request.model, &omitted_tensors);
  if (!omitted_tensors.empty()) {
    std::fprintf(stderr, "note: %zu attention masks and integer tensors are not counted: %.400s\n",
                 omitted_tensors.size(), text_of(omitted_tensors).c_str());
  }
  nlohmann::ordered_json rows;
  for (const Stage stage : {Stage::One, Stage::Two, Stage::Three}) {
    for (const Formats& formats : kPresetFormats) {
      for (const Offload offload : {Offload::None, Offload::Cpu, Offload::Nvme}) {
        const Strategy strategy{stage, formats, offload};
        rows.push_back(row_for(strategy, AnyOptimizer::plan(strategy, model, request.ranks)));
      }
    }
  }
  if (request.json)
    return print_line({{"parameters", model.total_elements()}, {"ranks", request.ranks}, {"plans", rows}});
  std::printf("%zu parameters in %zu units on %d GPUs, with Adam and one micro-batch a step\n\n",
              model.total_elements(), model.unit_count(), request.ranks);
  print_table(rows);
}

}  // namespace cli
