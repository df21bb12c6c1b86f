// Times everything that an optimizer library does in a training step, and prints one JSON line.
#include "cycle.hpp"

#include <optional>

#include "launcher.hpp"

namespace {

using bench::CycleJob;
using namespace shardopt;

using TypedOptimizer = PartitionedOptimizer<Stage::Two, Bf16>;

template <class Optimizer>
void run_passes(const CycleJob& job, Optimizer& optimizer, const bench::PreparedGradients& prepared, bool is_last) {
  const std::size_t units = optimizer.model().unit_count();
  for (UnitId unit = 0; unit < units; ++unit) optimizer.weights(unit).release();
  auto pass = optimizer.begin_backward({.last = is_last});
  for (UnitId unit = units; unit-- > 0;) {
    const auto weights = optimizer.weights(unit);
    if (job.push) {
      for (const TensorId tensor : optimizer.layout().tensors_of(unit)) pass.push(tensor, prepared[tensor]);
    } else {
      const auto gradients = pass.gradients(unit, Contents::Unspecified);
      for (const TensorId tensor : optimizer.layout().tensors_of(unit)) {
        if constexpr (std::same_as<Optimizer, AnyOptimizer>)
          prepared.copy(tensor, gradients[tensor].data);
        else
          prepared.copy(tensor, gradients[tensor].data());
      }
    }
    pass.done(unit);
  }
  pass.finish();
}

/// As in rows that have long had no gradient: in every step some moments cross into the subnormals.
template <class Optimizer>
void age_moments(Optimizer& optimizer) {
  for (const TensorSpec& spec : optimizer.model().tensors()) {
    std::vector<float> values(optimizer.model().elements(optimizer.model().find(spec.name)));
    for (const auto& [field, decay] : {std::pair{Field::FirstMoment, 0.9F}, {Field::SecondMoment, 0.999F}}) {
      for (std::size_t k = 0; k < values.size(); ++k) values[k] = k % 32 == 0 ? 0x1p-126F : values[k - 1] / decay;
      optimizer.write(spec.name, field, values);
    }
  }
}

/// `construct` fills in the optional that it is given.
template <class Optimizer, class Construct>
void measure(const CycleJob& job, const launcher::Ranks& ranks, const Construct& construct) {
  std::optional<Optimizer> optimizer;
  ranks.barrier();
  const double construct_milliseconds = bench::milliseconds_of([&] { construct(optimizer); });
  std::minstd_rand random(static_cast<unsigned>(ranks.rank) + 1);
  optimizer->initialize(
      [&](TensorId, std::size_t, std::span<float> values) { bench::fill_random(values, 0.02F, random); });
  if (job.idle) age_moments(*optimizer);
  const bench::PreparedGradients prepared(job, optimizer->model(), optimizer->loss_scale(), random);
  bench::Cycle{.rank = ranks.rank,
               .ranks = ranks.size,
               .barrier = [&] { ranks.barrier(); },
               .run_passes = [&](bool is_last) { run_passes(job, *optimizer, prepared, is_last); },
               .step = [&] { return optimizer->step().applied(); },
               .plan_bytes = optimizer->memory_plan().total(),
               .construct_milliseconds = construct_milliseconds}
      .time(job);
}

void run(const CycleJob& job) {
  const Model model = cli::make_model(job.model);
  if (job.shapes) return cli::print_line(cli::layers_of(model));
  const Strategy strategy = job.flags.strategy();
  if (job.interface == "c" && job.flags.transport == "threads" && !job.idle && !job.once_per_step)
    return bench::time_c_interface(job, model);
  const bool is_typed = job.interface == "typed" && strategy.stage == Stage::Two &&
                        strategy.formats == Bf16::kFormats && strategy.offload == Offload::None &&
                        strategy.rule == RuleKind::Adam && !job.once_per_step;
  if (!is_typed && job.interface != "any")
    throw std::runtime_error("--interface " + job.interface + " does not go with these flags");

  launcher::start_ranks(job.flags, [&](auto& comm) {
    if (is_typed) {
      return measure<TypedOptimizer>(job, launcher::ranks_of(comm), [&](auto& optimizer) {
        optimizer.emplace(model, comm,
                          Options<>{.groups = {{.lr = bench::kLearningRate, .weight_decay = bench::kWeightDecay}},
                                    .max_gradient_norm = bench::kMaxNorm});
      });
    }
    measure<AnyOptimizer>(job, launcher::ranks_of(comm), [&](auto& optimizer) {
      optimizer.emplace(strategy, model, comm,
                        AnyOptions{.groups = {{.lr = bench::kLearningRate, .weight_decay = bench::kWeightDecay}},
                                   .max_gradient_norm = bench::kMaxNorm,
                                   .schedule = job.once_per_step ? Schedule::OncePerStep : Schedule::EveryPass,
                                   .offload = {.directory = job.flags.offload_directory}});
    });
  });
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    CycleJob job;
    job.parse(argc, argv);
    run(job);
  });
}
