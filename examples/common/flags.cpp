#include "flags.hpp"

#include <cstdlib>

#include <CLI/CLI.hpp>

#include <shardopt/adapters/any_optimizer.hpp>

namespace launcher {

shardopt::Strategy JobFlags::strategy() const {
  return shardopt::StrategyNames{stage, precision, offload, rule}.parse();
}

void parse_flags(int argc, char** argv, const std::string& summary, JobFlags& job, const std::vector<Flag>& own) {
  CLI::App app(summary);
  app.option_defaults()->always_capture_default();
  for (const Flag& flag : own) {
    if (auto* const* count = std::get_if<int*>(&flag.value)) {
      app.add_option(flag.name, **count, flag.help)->check(CLI::Range(1, 1'000'000'000));
    } else if (auto* const* number = std::get_if<double*>(&flag.value)) {
      app.add_option(flag.name, **number, flag.help)->check(CLI::NonNegativeNumber);
    } else if (auto* const* text = std::get_if<std::string*>(&flag.value)) {
      app.add_option(flag.name, **text, flag.help);
    } else {
      app.add_flag(flag.name, *std::get<bool*>(flag.value), flag.help);
    }
  }
  app.add_option("--stage", job.stage, "ZeRO stage")->check(CLI::Range(1, 3));
  std::vector<std::string> precisions;
  precisions.reserve(shardopt::kPresetFormats.size());
  for (const shardopt::Formats& formats : shardopt::kPresetFormats) precisions.emplace_back(name_of(formats));
  app.add_option("--precision", job.precision, "Format of weights and gradients")->check(CLI::IsMember(precisions));
  app.add_option("--ranks", job.ranks, "Ranks to start; under your own mpirun, its count holds")
      ->check(CLI::Range(1, 256));
  app.add_option("--transport", job.transport, "Ranks are threads, or processes started with mpirun")
      ->check(CLI::IsMember({"threads", "mpi"}));
  app.add_option("--rule", job.rule, "The update rule")->check(CLI::IsMember({"adam", "sgd", "lion"}));
  app.add_option("--offload", job.offload, "Where masters and moments live")
      ->check(CLI::IsMember({"none", "cpu", "nvme"}));
  app.add_option("--offload-directory", job.offload_directory, "For the file of --offload nvme");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    std::exit(app.exit(error));  // NOLINT(concurrency-mt-unsafe): no other thread has started
  }
  job.arguments.assign(argv + 1, argv + argc);
}

}  // namespace launcher
