// Times a copy, the kernels and a whole step on one GPU, with events, and prints one JSON line.
#include <algorithm>

#include <nlohmann/json.hpp>

#include "launcher.hpp"
#include "models.hpp"
#include "workloads.hpp"

namespace {

using namespace bench;

struct Job {
  launcher::JobFlags flags{.stage = 1, .precision = "bf16", .ranks = 1};
  std::string model = "gpt2";
  int repeats = 15;
  bool shapes = false;
  bool step_only = false;
};

void time_kernels(Stopwatch& watch, const Model& model, nlohmann::ordered_json& line) {
  CudaDevice& device = watch.device();
  Workloads workloads(watch, model);
  const auto time_update = [&](const Formats& formats, Format gradient) {
    const auto workload = workloads.make_update(formats, gradient);
    return watch.measure_bandwidth(workload.bytes, [&] { device.launch<Adam>(workload.args, watch.stream()); });
  };
  const auto time_reduce = [&](const Workload<kernels::Reduce>& workload) {
    return watch.measure_bandwidth(workload.bytes, [&] { device.launch(workload.args, watch.stream()); });
  };
  line["copy_gbs"] = workloads.measure_copy();
  line["update_gbs"] = time_update(Bf16::kFormats, Format::Fp32);
  line["kernel_gbs"] = {
      {"update, bf16, single rank", time_update(Bf16::kFormats, Format::Bf16)},
      {"update, fp16", time_update(Fp16::kFormats, Format::Fp32)},
      {"update, fp32", time_update(Fp32::kFormats, Format::Fp32)},
      {"update, bf16-compact", time_update(Bf16Compact::kFormats, Format::Fp32)},
      {"update, bf16-compact, single rank", time_update(Bf16Compact::kFormats, Format::Bf16)},
      {"reduce, bf16, norm only", time_reduce(workloads.make_norm(Format::Bf16))},
      {"reduce, bf16, 1 rank", time_reduce(workloads.make_reduce(Format::Bf16, 1, false))},
      {"reduce, bf16, 1 rank, accumulating", time_reduce(workloads.make_reduce(Format::Bf16, 1, true))},
      {"reduce, bf16, 8 ranks", time_reduce(workloads.make_reduce(Format::Bf16, 8, false))},
      {"reduce, fp16, 8 ranks", time_reduce(workloads.make_reduce(Format::Fp16, 8, false))},
      {"reduce, fp32, 8 ranks", time_reduce(workloads.make_reduce(Format::Fp32, 8, false))}};
}

/// The gradients are there when the watch starts, as they are for the peers: on the GPU or, with `starts_on_host`,
/// where an offload policy moves them during the backward pass.
double time_step(AnyOptimizer& optimizer, Stopwatch& watch, bool starts_on_host) {
  const RandomSource random(watch);
  const double milliseconds = watch.measure_milliseconds([&] {
    auto pass = optimizer.begin_backward({.last = true}, watch.stream());
    for (UnitId unit = optimizer.model().unit_count(); unit-- > 0;) {
      const auto gradients = pass.gradients(unit, Contents::Unspecified);
      for (const TensorId tensor : optimizer.layout().tensors_of(unit)) random.fill(gradients[tensor]);
    }
    watch.start();
    pass.finish();
    if (starts_on_host) {
      float first_value = 0;
      optimizer.read(TensorId{0}, Field::Gradient, 0, {&first_value, 1});  // waits for all transfers
      watch.start();
    }
    optimizer.step({}, watch.stream());
  });
  if (optimizer.steps() <= Stopwatch::kWarmUps)
    throw std::runtime_error("steps were skipped, so their time would mean nothing");
  return milliseconds;
}

void run(const Job& job) {
  const Model model = cli::make_model(job.model);
  nlohmann::ordered_json line{{"model", job.model}, {"elements", model.total_elements()}};
  if (job.shapes) {
    line["layers"] = cli::layers_of(model);
  } else {
    if (job.flags.ranks != 1 || job.flags.transport != "threads")
      throw std::runtime_error("this benchmark has one rank");
    run_ranks<CudaDevice>(1, [&](auto& comm) {
      comm.device().load_kernels();
      comm.device().template load_rule<Adam>();
      Stopwatch watch(comm.device(), job.repeats);
      if (!job.step_only) time_kernels(watch, model, line);
      AnyOptimizer optimizer(job.flags.strategy(), model, comm,
                             {.groups = {{.weight_decay = 0.01}},
                              .max_gradient_norm = 1.0,
                              .offload = {.directory = job.flags.offload_directory}});
      optimizer.initialize([](TensorId, std::size_t, std::span<float> values) { std::ranges::fill(values, 0.02F); });
      line["step_ms"] = time_step(optimizer, watch, false);
      if (job.flags.offload != "none") line["step_from_host_ms"] = time_step(optimizer, watch, true);
    });
  }
  cli::print_line(line);
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    Job job;
    launcher::parse_flags(
        argc, argv, "Times a copy, the kernels and a step (norm, clip, AdamW, new weights) on one GPU.", job.flags,
        {{"--model", &job.model, cli::kModelHelp},
         {"--repeats", &job.repeats, "Timed runs of each"},
         {"--step-only", &job.step_only, "Leave out the copy and the kernels"},
         {"--shapes", &job.shapes, "Only print the model's shapes, for the peers"}});
    run(job);
  });
}
