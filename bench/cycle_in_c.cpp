// The cycle through the C interface.
#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include <shardopt/adapters/shardopt_c.h>

#include "cycle.hpp"

namespace bench {
namespace {

// The other ranks may be waiting at the barrier, so a failure ends the process.
void require(shardopt_status status) {
  if (status == SHARDOPT_OK) return;
  std::fprintf(stderr, "error: %s\n", shardopt_last_error());
  std::_Exit(1);
}

struct CJob {
  const CycleJob& job;
  const shardopt::Model& model;
  shardopt_model* described = nullptr;
  std::vector<std::vector<std::size_t>> tensors_by_unit{model.unit_count()};
  std::barrier<> barrier{job.flags.ranks};

  void run_passes(shardopt_optimizer* optimizer, const PreparedGradients& prepared, bool is_last) const {
    for (std::size_t unit = 0; unit < model.unit_count(); ++unit) {
      require(shardopt_lease(optimizer, unit, nullptr));
      require(shardopt_release(optimizer, unit));
    }
    require(shardopt_begin_backward(optimizer, 1, is_last ? 1 : 0, nullptr));
    for (std::size_t unit = model.unit_count(); unit-- > 0;) {
      require(shardopt_lease(optimizer, unit, nullptr));
      for (const std::size_t tensor : tensors_by_unit[unit]) {
        void* buffer = nullptr;
        require(job.push ? shardopt_push(optimizer, tensor, prepared[{tensor}].data, prepared[{tensor}].count)
                         : shardopt_gradient(optimizer, tensor, 0, &buffer));
        if (!job.push) prepared.copy({tensor}, buffer);
      }
      require(shardopt_done(optimizer, unit));
      require(shardopt_release(optimizer, unit));
    }
    require(shardopt_finish(optimizer));
  }

  void run_rank(shardopt_comm* comm) {
    shardopt_options options{};
    options.stage = job.flags.stage;
    options.precision = job.flags.precision.c_str();
    options.offload = job.flags.offload.c_str();
    options.offload_directory = job.flags.offload_directory.c_str();
    options.rule = job.flags.rule.c_str();
    options.max_gradient_norm = kMaxNorm;
    shardopt_optimizer* optimizer = nullptr;
    const double construct_milliseconds =
        milliseconds_of([&] { require(shardopt_create(described, comm, &options, &optimizer)); });
    require(shardopt_set_group(optimizer, 0, "lr", kLearningRate));
    require(shardopt_set_group(optimizer, 0, "weight_decay", kWeightDecay));

    std::minstd_rand random(static_cast<unsigned>(shardopt_comm_rank(comm)) + 1);
    const shardopt_fill fill = [](void* engine, std::size_t, std::size_t, float* values, std::size_t count) {
      fill_random(std::span(values, count), 0.02F, *static_cast<std::minstd_rand*>(engine));
    };
    require(shardopt_initialize(optimizer, fill, &random, nullptr));
    const PreparedGradients prepared(job, model, 1, random);
    const auto step = [&] {
      shardopt_report report{};
      require(shardopt_step(optimizer, nullptr, nullptr, &report));
      return report.applied != 0;
    };
    Cycle{.rank = shardopt_comm_rank(comm),
          .ranks = job.flags.ranks,
          .barrier = [&] { barrier.arrive_and_wait(); },
          .run_passes = [&](bool is_last) { run_passes(optimizer, prepared, is_last); },
          .step = step,
          .construct_milliseconds = construct_milliseconds}
        .time(job);
    shardopt_destroy(optimizer);
  }
};

}  // namespace

void time_c_interface(const CycleJob& job, const shardopt::Model& model) {
  CJob shared{job, model};
  require(shardopt_model_create(&shared.described));
  for (const shardopt::TensorSpec& spec : model.tensors()) {
    shardopt_tensor tensor{};
    tensor.name = spec.name.c_str();
    tensor.axes = spec.shape.size();
    tensor.shape = spec.shape.data();
    tensor.unit = spec.unit;
    require(shardopt_model_add(shared.described, &tensor, &shared.tensors_by_unit[spec.unit].emplace_back()));
  }
  const auto body = [](shardopt_comm* comm, void* context) {
    static_cast<CJob*>(context)->run_rank(comm);
    return SHARDOPT_OK;
  };
  require(shardopt_run_ranks(job.flags.ranks, nullptr, body, &shared));
  shardopt_model_destroy(shared.described);
}

}  // namespace bench
