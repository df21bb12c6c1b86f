#pragma once

#include <vector>

#include "rig.hpp"

namespace testing {

struct Offloading {
  Offload offload;
  OffloadOptions options{};
};

/// Every way to offload at a stage.
inline std::vector<Offloading> offloadings_at(Stage stage) {
  std::vector<Offloading> all{{Offload::Cpu}, {Offload::Cpu, {.update_on = Processor::Gpu}}, {Offload::Nvme}};
  for (std::size_t index = 0; stage == Stage::Three && index < 3; ++index) {
    Offloading with_weights = all[index];
    with_weights.options.weights = true;
    all.push_back(with_weights);
  }
  for (Offloading& each : all) {
    each.options.threads = 1;
    each.options.directory = ".";
  }
  return all;
}

}  // namespace testing
