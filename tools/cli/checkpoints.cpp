#include <chrono>
#include <cinttypes>
#include <cstdio>

#include <shardopt/adapters/any_optimizer.hpp>
#include <shardopt/checkpoint/consolidate.hpp>

#include "commands.hpp"

namespace cli {
namespace {

using namespace shardopt;

/// On standard error, once the work has taken a second: in place on a terminal, and line by line in a log.
class ProgressLine {
 public:
  explicit ProgressLine(const char* verb) : verb_(verb) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (is_terminal_) std::fputs("\r\33[K", stderr);
  }

  void operator()(std::size_t done, std::size_t total) {
    using namespace std::chrono_literals;
    if (Clock::now() < next_) return;
    next_ = Clock::now() + (is_terminal_ ? 200ms : 5000ms);
    std::fprintf(stderr, "%s %zu of %zu MB%c", verb_, done / 1'000'000, total / 1'000'000, is_terminal_ ? '\r' : '\n');
  }

 private:
  using Clock = std::chrono::steady_clock;

  const char* verb_;
  bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  Clock::time_point next_ = Clock::now() + std::chrono::seconds(1);
};

std::size_t count_parameters(const Manifest& manifest) {
  std::size_t element_count = 0;
  for (const StoredTensor& tensor : manifest.tensors) element_count += tensor.is_buffer ? 0 : tensor.elements();
  return element_count;
}

nlohmann::ordered_json summary_of(const Path& path, const Manifest& manifest) {
  std::size_t bytes = 0;
  for (const auto& [name, file] : manifest.files) bytes += file.bytes;
  return {{"checkpoint", path.string()},
          {"steps", manifest.ledger.steps},
          {"ranks", manifest.ranks},
          {"rule", manifest.rule},
          {"parameters", count_parameters(manifest)},
          {"files", manifest.files.size()},
          {"bytes", bytes}};
}

void print_contents(nlohmann::ordered_json summary, const Manifest& manifest, bool as_json) {
  const bool has_optimizer_state = !manifest.files.empty();
  if (as_json) {
    nlohmann::ordered_json& tensors = summary["tensors"] = nlohmann::ordered_json::array();
    for (const StoredTensor& tensor : manifest.tensors) {
      tensors.push_back(
          {{"name", tensor.name}, {"aliases", tensor.aliases}, {"shape", tensor.shape}, {"dtype", tensor.dtype}});
      if (has_optimizer_state)
        tensors.back().update({{"frozen", !tensor.has_moments},
                               {"group", tensor.group},
                               {"steps", tensor.steps},
                               {"keep_fp32", tensor.keep_fp32},
                               {"is_buffer", tensor.is_buffer}});
    }
    return print_line(summary);
  }
  // As JSON, so that no name can send control codes to the terminal.
  for (const auto& [key, value] : summary.items()) std::printf("%-14s%.400s\n", key.c_str(), text_of(value).c_str());
  std::puts("");
  for (const StoredTensor& tensor : manifest.tensors) {
    std::string state;
    if (has_optimizer_state)
      state = tensor.has_moments ? detail::join({"group ", tensor.group, ", ", tensor.steps, " steps"}) : "frozen";
    if (tensor.is_buffer) state = "buffer";
    if (tensor.keep_fp32) state += ", keep_fp32";
    if (!tensor.aliases.empty()) state += (state.empty() ? "also " : ", also ") + text_of(tensor.aliases);
    const std::string quoted_dtype = text_of(tensor.dtype);  // a published model's can be any text
    std::printf("%-48s %-18s %-5s %s\n", text_of(tensor.name).c_str(), to_string(tensor.shape).c_str(),
                quoted_dtype.substr(1, quoted_dtype.size() - 2).c_str(), state.c_str());
  }
}

}  // namespace

void consolidate(const Request& request) {
  const Path checkpoint = find_checkpoint(request.checkpoint);
  std::vector<Path> files;
  {
    ProgressLine progress("written");
    files =
        shardopt::consolidate(checkpoint, request.out_folder,
                              {StrategyNames{.precision = request.dtype}.parse().formats.weight,
                               request.max_shard_bytes, std::ref(progress), request.config, request.duplicate_tied});
  }
  if (!std::filesystem::exists(Path(request.out_folder) / kModelConfigName)) {
    std::fprintf(stderr, "note: %s has no %s, which transformers needs; copy the model's there, or use --config\n",
                 request.out_folder.c_str(), kModelConfigName);
  }
  if (request.json)
    return print_line({{"checkpoint", checkpoint.string()},
                       {"dtype", request.dtype},
                       {"files", std::vector<std::string>(files.begin(), files.end())}});
  for (const Path& file : files) std::printf("wrote %s\n", file.c_str());
}

void inspect(const Request& request) {
  if (is_published_model(request.checkpoint)) {
    const Manifest manifest = detail::Archive::of_model(request.checkpoint).manifest();
    return print_contents(
        {{"model", request.checkpoint}, {"parameters", count_parameters(manifest)}, {"files", manifest.ranks}},
        manifest, request.json);
  }
  const Path checkpoint = find_checkpoint(request.checkpoint);
  const Manifest manifest = Manifest::read(checkpoint);
  nlohmann::ordered_json summary = summary_of(checkpoint, manifest);
  if (manifest.scales_loss) summary["loss_scale"] = manifest.ledger.scaler.scale;
  summary["version"] = manifest.version;
  if (manifest.weight_dtype) summary["weight_dtype"] = *manifest.weight_dtype;
  if (manifest.rounding_seed) summary["rounding_seed"] = *manifest.rounding_seed;
  summary["groups"] = manifest.groups;
  summary["metadata"] = manifest.metadata.read_all();
  print_contents(std::move(summary), manifest, request.json);
}

void verify(const Request& request) {
  const Path checkpoint = find_checkpoint(request.checkpoint);
  Manifest manifest;
  {
    ProgressLine progress("checked");
    manifest = verify_checkpoint(checkpoint, std::ref(progress));
  }
  if (request.json) return print_line(summary_of(checkpoint, manifest));
  std::printf("%s is whole: %zu files, %zu tensors, step %" PRIu64 "\n", checkpoint.c_str(), manifest.files.size(),
              manifest.tensors.size(), manifest.ledger.steps);
}

}  // namespace cli
