#include "rig.hpp"

#include "run_on_threads.hpp"

namespace testing {

std::string to_string(const Setup& setup) {
  return detail::join({"stage ", static_cast<int>(setup.stage), ", ", name_of(setup.format), ", ", setup.ranks,
                       " ranks, ", setup.replicas, " replicas, ", setup.hardware == Hardware::Host ? "host" : "device",
                       ", offload ", name_of(setup.offload), ", seed ", setup.seed});
}

void Optimizer::backward(const std::vector<std::pair<TensorId, float>>& gradients, const PassOptions& options) {
  const auto pass = begin_backward(options);
  for (const auto& [tensor, value] : gradients) pass->write(tensor, Values(model().elements(tensor), value));
  pass->finish();
}

void run(const Setup& setup, const std::function<void(Rank&)>& body) {
  if (setup.hardware == Hardware::Device) return run_on_device(setup, body);
  run_on_threads<HostDevice>(
      setup, [&](HostDevice*) { return HostOptions{.threads = setup.threads, .isa = setup.isa}; }, body);
}

void run(const Setup& setup, const Model& model, AdamOptions options,
         const std::function<void(Optimizer&, int rank)>& body) {
  if (options.loss_scaling.initial == LossScaling{}.initial) options.loss_scaling.initial = 16;
  run(setup, [&](Rank& rank) {
    const auto optimizer = rank.construct(model, options, setup.stage, setup.format, setup.offload);
    optimizer->initialize([](TensorId, std::size_t) { return 1.0F; });
    body(*optimizer, rank.rank());
  });
}

}  // namespace testing
