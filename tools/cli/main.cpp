// The `shardopt` tool.
#include <cstdio>
#include <exception>
#include <string>

#include <CLI/CLI.hpp>

#include "commands.hpp"

int main(int argc, char** argv) try {
  CLI::App app("Inspects and converts shardopt checkpoints, and plans memory.", "shardopt");
  app.require_subcommand(1);
  app.set_version_flag("--version", SHARDOPT_VERSION);
  cli::Request request;
  const auto add_command = [&](const char* name, const char* help, void (*run)(const cli::Request&)) {
    CLI::App* command = app.add_subcommand(name, help)->callback([&request, run] { run(request); });
    command->add_flag("--json", request.json, "Print the result as JSON");
    command->option_defaults()->always_capture_default();
    return command;
  };
  const auto add_checkpoint = [&](CLI::App* command) {
    command->add_option("checkpoint", request.checkpoint, "A checkpoint, or a run's folder for its newest")->required();
    return command;
  };

  CLI::App* consolidate =
      add_checkpoint(add_command("consolidate", "Write the weights as a safetensors model", cli::consolidate));
  consolidate->add_option("out_dir", request.out_folder, "Where to write it")->required();
  consolidate->add_option("--dtype", request.dtype)->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  consolidate
      ->add_option("--max-shard-size", request.max_shard_bytes, "The most bytes in one file, such as 5GB or 500MiB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE");
  consolidate->add_option("--config", request.config,
                          "A config.json to copy, or its directory; by default the one in the run's directory");
  consolidate->add_flag("--duplicate-tied", request.duplicate_tied, "Write a tied tensor under each of its names");
  add_command("inspect", "Show what a checkpoint or a safetensors model holds", cli::inspect)
      ->add_option("checkpoint", request.checkpoint, "A checkpoint, a run's folder for its newest, or a model")
      ->required();
  add_checkpoint(add_command("verify", "Check every byte of a checkpoint", cli::verify));

  CLI::App* plan = add_command("plan", "Show memory per rank and traffic per step for each strategy", cli::plan);
  CLI::App* source = plan->add_option_group("the model")->require_option(1);
  source->add_option("--params", request.parameters, "Its size, such as 7.5e9")
      ->check(CLI::Range(1.0, 4e12))
      ->default_str("");
  source->add_option("model,--model", request.model, cli::kModelHelp);
  plan->add_option("--ranks", request.ranks)->check(CLI::Range(1, 1 << 20));
  plan->add_option("--layers", request.layers, "Equal units to cut --params into")->check(CLI::Range(1, 1 << 16));

  CLI11_PARSE(app, argc, argv);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
