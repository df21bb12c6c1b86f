// Trains a small byte-level GPT on a text file, or fine-tunes a published GPT-2, on several ranks.
#include <algorithm>
#include <chrono>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <numbers>
#include <random>
#include <string>

#include <shardopt/checkpoint.hpp>

#include "launcher.hpp"
#include "trainer.hpp"
#include "weight_hash.hpp"

namespace {

using launcher::mebibytes;
using launcher::Ranks;
using shardopt::AnyOptimizer;

constexpr int kDefaultSteps = 800;

struct Job {
  launcher::JobFlags flags;
  std::string data = DEFAULT_DATA;
  int accumulate = 1;
  int steps = kDefaultSteps;
  std::string save{};
  std::string resume{};
  int save_every = 200;
  std::string pretrained{};
  std::string tokens{};
  int sequences = 4;
  int length = 64;
  double lr = 0;
  int report_every = 50;
  int seed = 1;
  int sample = 240;
};

/// The hyperparameters after `applied` steps: unless --lr is given, a warm-up and then a cosine down to a tenth. They
/// do not depend on --steps, so a run that is resumed with more steps is the same as one that had them from the start.
shardopt::AnyGroup schedule(const Job& job, gpt::Group group, std::uint64_t applied) {
  const std::map<std::string, double> peaks{{"adam", 6e-3}, {"lion", 1e-3}, {"sgd", 0.1}};
  const double peak = peaks.at(job.flags.rule) / (job.pretrained.empty() ? 1 : 50);
  const double progress = std::min(1.0, static_cast<double>(applied + 1) / kDefaultSteps);
  const double lr = peak * std::min(1.0, progress / 0.05) * (0.55 + 0.45 * std::cos(std::numbers::pi * progress));
  if (job.flags.rule == "sgd") return {.lr = job.lr > 0 ? job.lr : lr, .momentum = 0.9};
  return {.lr = job.lr > 0 ? job.lr : lr, .beta2 = 0.99, .weight_decay = group == gpt::kDecayed ? 0.1 : 0.0};
}

gpt::Config config_of(const Job& job) {
  const auto seed = static_cast<unsigned>(job.seed - 1);
  if (job.pretrained.empty()) return {.context = static_cast<std::size_t>(job.length), .seed = seed};
  const std::string path = job.pretrained + "/config.json";
  try {
    const auto json = shardopt::Json::parse(std::ifstream(path));
    const gpt::Config config{.context = json.at("n_positions"),
                             .width = json.at("n_embd"),
                             .heads = json.at("n_head"),
                             .blocks = json.at("n_layer"),
                             .vocabulary = json.at("vocab_size"),
                             .seed = seed,
                             .layer_norm_epsilon = json.value("layer_norm_epsilon", gpt::Config{}.layer_norm_epsilon),
                             .is_head_tied = json.value("tie_word_embeddings", true)};
    if (!json.value("scale_attn_weights", true) || json.value("scale_attn_by_inverse_layer_idx", false))
      throw std::runtime_error("scale_attn_weights must be true, and scale_attn_by_inverse_layer_idx false");
    if (json.at("activation_function") != "gelu_new" || config.heads == 0 || config.width % config.heads != 0)
      throw std::runtime_error("its activation or heads are not GPT-2's");
    if (config.context < static_cast<std::size_t>(job.length))
      throw std::runtime_error("its context is shorter than --length");
    return config;
  } catch (const std::exception& error) {
    throw std::runtime_error(path + " must be there and describe a GPT-2: " + error.what());
  }
}

/// Published files may have a prefix, and hold each block's causal mask.
std::string own_name(const std::string& published) {
  if (published.ends_with(".attn.bias") || published.ends_with(".attn.masked_bias")) return "";
  return published.starts_with("transformer.") ? published.substr(published.find('.') + 1) : published;
}

void print_setup(const Job& job, const gpt::Corpus& corpus, const shardopt::Model& model, int ranks,
                 const shardopt::MemoryPlan& plan, const shardopt::MemoryPlan& unpartitioned) {
  std::printf("%zu parameters, stage %d, %s, %d ranks over %s\n", model.total_elements(), job.flags.stage,
              job.flags.precision.c_str(), ranks, job.flags.transport.c_str());
  std::printf("%zu tokens of text; guessing from their frequencies alone has loss %.4f\n", corpus.tokens().size(),
              corpus.entropy());
  std::printf("memory per rank %.2f MiB, against %.2f MiB unpartitioned\n", mebibytes(plan.total()),
              mebibytes(unpartitioned.total()));
}

bool is_same_directory(const std::filesystem::path& first, const std::filesystem::path& second) {
  std::error_code error;
  return std::filesystem::equivalent(first, second, error);
}

/// Whether --resume names the directory of --save, or a checkpoint in it.
bool is_resuming_in_place(const Job& job) {
  if (job.resume.empty() || job.save.empty()) return false;
  return is_same_directory(job.resume, job.save) ||
         is_same_directory(shardopt::find_checkpoint(job.resume) / "..", job.save);
}

/// Puts config.json in the run's directory, where `shardopt consolidate` finds it.
void copy_model_config(const Job& job) {
  const shardopt::Path source = shardopt::Path(job.pretrained) / shardopt::kModelConfigName;
  const shardopt::Path target = shardopt::Path(job.save) / shardopt::kModelConfigName;
  if (!std::filesystem::exists(target)) std::filesystem::copy_file(source, target);
  const auto parse_file = [](const shardopt::Path& path) {
    return shardopt::Json::parse(std::ifstream(path), nullptr, /*allow_exceptions=*/false);
  };
  if (parse_file(source) == parse_file(target)) return;
  throw std::runtime_error(target.string() + " differs from " + source.string() +
                           "; remove it, or choose another --save");
}

/// Collective. Checks --save before any training, and returns whether the directory has a checkpoint.
bool prepare_run_directory(const Job& job, AnyOptimizer& optimizer, const Ranks& ranks) {
  shardopt::prepare_saving(optimizer, job.save);
  const bool has_checkpoint = ranks.gather(shardopt::list_checkpoints(job.save).empty() ? 0 : 1)[0] != 0;
  if (has_checkpoint && !is_resuming_in_place(job)) {
    throw std::runtime_error(job.save + " has checkpoints, which this run would delete; continue them with --resume " +
                             job.save + ", or choose another --save");
  }
  if (ranks.rank == 0 && !job.pretrained.empty()) copy_model_config(job);
  return has_checkpoint;
}

void save_step(const Job& job, AnyOptimizer& optimizer, int step) {
  shardopt::save_checkpoint(optimizer, job.save, {.metadata = {{"step", step}}, .keep_last = 2});
}

/// Sets the state, and returns the steps that the run has made. Skipped ones count, as they have used up their batches.
int start(const Job& job, AnyOptimizer& optimizer, gpt::Trainer& trainer, const Ranks& ranks) {
  const bool is_new_run = !job.save.empty() && !prepare_run_directory(job, optimizer, ranks);
  // A scheduler can then use one command for the first launch and for each restart.
  const bool is_first_launch = is_new_run && is_same_directory(job.resume, job.save);
  if (is_first_launch && ranks.rank == 0)
    std::printf("%s has no checkpoint; starting from step 0\n", job.resume.c_str());
  if (job.resume.empty() || is_first_launch) {
    if (job.pretrained.empty()) trainer.initialize();
    if (!job.pretrained.empty()) shardopt::load_pretrained(optimizer, job.pretrained, {.rename = own_name});
    return 0;
  }
  const shardopt::LoadReport loaded = shardopt::load_checkpoint(optimizer, job.resume);
  if (ranks.rank == 0) std::printf("resumed from %s\n", loaded.path.c_str());
  const bool is_ours = !loaded.metadata.empty() && loaded.metadata[0].contains("step");
  const int step = is_ours ? loaded.metadata[0]["step"].get<int>() : static_cast<int>(optimizer.steps());
  if (is_new_run && step >= job.steps) save_step(job, optimizer, step);  // no step is left that would save
  return step;
}

void train(const Job& job, const gpt::Corpus& corpus, AnyOptimizer& optimizer, gpt::Trainer& trainer,
           const Ranks& ranks) {
  const int first = 1 + start(job, optimizer, trainer, ranks);
  const auto began = std::chrono::steady_clock::now();
  const double tokens_per_step = 1.0 * job.sequences * job.length * job.accumulate * ranks.size;
  double loss_sum = 0;
  int passes = 0;

  for (int step = first; step <= job.steps; ++step) {
    for (int micro = 1; micro <= job.accumulate; ++micro, ++passes) {
      loss_sum +=
          trainer.forward(corpus.batch(static_cast<std::size_t>(job.sequences), {step, micro, ranks.rank})).loss();
      trainer.backward(micro == job.accumulate);
    }
    for (const gpt::Group group : {gpt::kDecayed, gpt::kUndecayed}) {
      optimizer.set_group(group, schedule(job, group, optimizer.steps()));
    }
    const shardopt::StepReport report = optimizer.step();

    if (!job.save.empty() && (step % job.save_every == 0 || step == job.steps)) save_step(job, optimizer, step);

    if (step != first && step % job.report_every != 0 && step != job.steps) continue;
    const double loss = ranks.mean(std::exchange(loss_sum, 0) / std::exchange(passes, 0));
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - began;
    if (ranks.rank != 0) continue;
    std::printf("step %4d/%d  loss %.4f  gradient norm %6.3f  skipped %" PRIu64 "  %.0f tokens/s\n", step, job.steps,
                loss, report.gradient_norm(), static_cast<std::uint64_t>(step) - report.steps(),
                (step - first + 1) * tokens_per_step / elapsed.count());
    std::fflush(stdout);
  }
}

/// Every rank draws the same sample, since at stage 3 all of them take part in each forward pass.
std::string sample(gpt::Trainer& trainer, std::size_t context, int bytes) {
  constexpr float kTemperature = 0.6F;
  std::mt19937 random;
  std::string text = "\n";
  while (std::ssize(text) <= bytes) {
    const std::string_view seen = std::string_view(text).substr(text.size() - std::min(text.size(), context));
    gpt::Batch batch{.length = seen.size()};
    for (const char byte : seen) batch.inputs.push_back(static_cast<std::uint8_t>(byte));
    const auto odds = trainer.forward(batch).next_token_probabilities();
    std::vector<double> sharpened;
    for (const float odd : odds) sharpened.push_back(std::pow(odd, 1 / kTemperature));
    const int byte = std::discrete_distribution(sharpened.begin(), sharpened.end())(random);
    text += byte == '\n' || (byte >= ' ' && byte != 0x7F) ? static_cast<char>(byte) : ' ';
  }
  return text;
}

void run(const Job& job) {
  if (job.pretrained.empty() != job.tokens.empty()) throw std::runtime_error("--pretrained and --tokens go together");
  const gpt::Config config = config_of(job);
  const auto length = static_cast<std::size_t>(job.length);
  const gpt::Corpus corpus =
      job.tokens.empty() ? gpt::Corpus(job.data, length) : gpt::Corpus(job.tokens, length, config.vocabulary);
  const shardopt::Model model = gpt::Gpt(config).model();
  const shardopt::AnyOptions options{.groups = {{}, {}},
                                     .max_gradient_norm = 1.0,
                                     .buffers = {.open_units = 1, .leased_units = 1},
                                     .rounding_seed = config.seed};

  launcher::launch(job.flags, model, options, [&](AnyOptimizer& optimizer, const Ranks& ranks) {
    if (ranks.rank == 0) {
      const auto unpartitioned = AnyOptimizer::plan(
          {.formats = job.flags.strategy().formats, .rule = job.flags.strategy().rule}, model, 1, options);
      print_setup(job, corpus, model, ranks.size, optimizer.memory_plan(), unpartitioned);
    }
    gpt::Trainer trainer(optimizer, config);
    train(job, corpus, optimizer, trainer, ranks);

    const std::string text = job.tokens.empty() ? "sample:" + sample(trainer, length, job.sample) + "\n" : "";
    const double loss =
        trainer.forward(corpus.batch(job.tokens.empty() ? 64 : 2, {})).loss();  // one batch, whatever the ranks
    const std::uint64_t hash = launcher::hash_of_masters(optimizer);
    if (ranks.rank == 0) std::printf("%sloss %.4f weights %016" PRIx64 "\n", text.c_str(), loss, hash);
  });
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    Job job;
    launcher::parse_flags(
        argc, argv, "Trains a small byte-level GPT on a text file, or fine-tunes a published GPT-2.", job.flags,
        {{"--data", &job.data, "The text"},
         {"--pretrained", &job.pretrained, "A GPT-2's folder, with config.json and safetensors"},
         {"--tokens", &job.tokens, "For --pretrained: the text as token ids of 16, 32 or 64 bits"},
         {"--sequences", &job.sequences, "In one rank's micro-batch"},
         {"--length", &job.length, "Tokens in a sequence"},
         {"--lr", &job.lr, "A constant learning rate; 0 follows a schedule"},
         {"--seed", &job.seed, "Of the initial weights, and of the rounding under bf16-compact"},
         {"--sample", &job.sample, "Bytes to generate at the end"},
         {"--report-every", &job.report_every, "Steps between lines of progress"},
         {"--accumulate", &job.accumulate, "Micro-batches in a step"},
         {"--steps", &job.steps, "Steps in the whole run, counted from its start"},
         {"--save", &job.save, "A folder for checkpoints; the last two are kept"},
         {"--save-every", &job.save_every, "Steps between checkpoints; the last step is saved too"},
         {"--resume", &job.resume, "A checkpoint, or a run's folder for its newest; may equal --save from the start"}});
    run(job);
  });
}
