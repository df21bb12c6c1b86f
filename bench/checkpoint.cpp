// Times a save and a load beside the disk's own speed, and prints one JSON line.
#include <shardopt/checkpoint.hpp>

#include "bare_disk.hpp"
#include "launcher.hpp"
#include "models.hpp"

using namespace shardopt;

namespace {

struct Job {
  launcher::JobFlags flags{.precision = "bf16"};
  std::string model = "gpt2-medium";
  std::string folder = "shardopt-benchmark-run";
  int repeats = 3;
  bool keep = false;
  bool calls = false;
};

/// Collective. Until the last rank is done.
template <class Work>
double time_together(const launcher::Ranks& ranks, const Work& work) {
  ranks.barrier();
  return bench::milliseconds_of([&] {
    work();
    ranks.barrier();
  });
}

/// A save, and each of a load's two passes by itself, beside the bare disk.
nlohmann::ordered_json race_the_disk(const Job& job, AnyOptimizer& optimizer, const launcher::Ranks& ranks) {
  const std::size_t bytes = detail::round_up(12 * optimizer.model().total_elements(), detail::kFileAlignment);
  bench::BareDisk disk;
  bench::DiskRace save, verify, read;
  for (int repeat = 0; repeat < job.repeats; ++repeat) {
    Path saved;
    save.ours.push_back(time_together(ranks, [&] { saved = save_checkpoint(optimizer, job.folder); }));
    const LoadOptions options;
    detail::Loader loader(detail::EngineAccess::of(optimizer)->parts(), detail::Archive::of_checkpoint(saved), saved,
                          options);
    const auto read_bare = [&] {
      const std::vector<Path> files = detail::entries_matching(saved, {"*.safetensors"});
      if (ranks.rank == 0) read.time_bare([&](std::size_t depth) { return disk.read(files, depth); });
    };
    // Either side is the first to read the new files in every other round.
    if (repeat % 2 == 1) read_bare();
    verify.ours.push_back(time_together(ranks, [&] { loader.verify(); }));
    read.ours.push_back(time_together(ranks, [&] { loader.load(); }));
    if (repeat % 2 == 0) read_bare();
    if (ranks.rank != 0) continue;
    std::filesystem::remove_all(saved);
    save.time_bare([&](std::size_t depth) { return disk.write(job.folder, bytes, depth); });
  }
  if (ranks.rank != 0) return {};
  verify.bare = read.bare;
  return {{"mib", bytes >> 20}, {"save", save.result()}, {"verify", verify.result()}, {"read", read.result()}};
}

/// Shows `visit` every tensor, in parts that fit the room.
template <class Visitor>
void for_each_part(const Model& model, std::vector<float>& room, const Visitor& visit) {
  for (TensorId tensor{0}; tensor.index < model.tensors().size(); ++tensor.index) {
    for (std::size_t first = 0; first < model.elements(tensor); first += room.size())
      visit(tensor, first, std::span(room).first(std::min(room.size(), model.elements(tensor) - first)));
  }
}

nlohmann::ordered_json time_calls(const Job& job, AnyOptimizer& optimizer, const launcher::Ranks& ranks) {
  std::map<std::string, std::vector<double>> times;
  const auto time = [&](const char* name, const auto& work) { times[name].push_back(time_together(ranks, work)); };
  std::vector<float> room(std::size_t{1} << 24);
  for (int repeat = 0; repeat < job.repeats; ++repeat) {
    time("read_ms", [&] {
      for_each_part(optimizer.model(), room, [&](TensorId tensor, std::size_t first, std::span<float> part) {
        optimizer.read(tensor, Field::Master, first, part);
      });
    });
    time("write_ms", [&] {
      for_each_part(optimizer.model(), room, [&](TensorId tensor, std::size_t first, std::span<float> part) {
        optimizer.write(tensor, Field::Master, first, part);
      });
    });
    Path saved;
    time("save_ms", [&] { saved = save_checkpoint(optimizer, job.folder); });
    time("load_ms", [&] { load_checkpoint(optimizer, saved); });
    time("consolidate_ms", [&] {
      if (ranks.rank == 0) consolidate(saved, saved / "model");
    });
    time("pretrained_ms", [&] { load_pretrained(optimizer, saved / "model"); });
    std::optional<PendingSave> pending;
    time("start_saving_ms", [&] { pending.emplace(start_saving(optimizer, saved / "model" / "run")); });
    pending->wait();
    if (ranks.rank != 0) continue;
    std::filesystem::remove_all(job.keep && repeat + 1 == job.repeats ? saved / "model" : saved);
  }
  nlohmann::ordered_json line;
  for (const auto& [name, all] : times) line[name] = bench::median(all);
  return line;
}

void measure(const Job& job, AnyOptimizer& optimizer, const launcher::Ranks& ranks) {
  const auto fill = [](TensorId, std::size_t first, std::span<float> values) {
    for (float& value : values) value = static_cast<float>(first++ % 1009) / 5e4F;
  };
  optimizer.initialize(fill);
  std::vector<float> room(std::size_t{1} << 20);
  for_each_part(optimizer.model(), room, [&](TensorId tensor, std::size_t first, std::span<float> part) {
    fill(tensor, first, part);  // a disk may skip zeros
    for (const Field field : {Field::FirstMoment, Field::SecondMoment}) optimizer.write(tensor, field, first, part);
  });
  const auto figures = job.calls ? time_calls(job, optimizer, ranks) : race_the_disk(job, optimizer, ranks);
  if (ranks.rank != 0) return;
  nlohmann::ordered_json line{{"model", job.model}, {"ranks", ranks.size}};
  line.update(figures);
  cli::print_line(line);
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    Job job;
    launcher::parse_flags(argc, argv, "Times a save and a load beside the disk's own speed.", job.flags,
                          {{"--model", &job.model, cli::kModelHelp},
                           {"--folder", &job.folder, "The run's folder"},
                           {"--repeats", &job.repeats, "Timed rounds"},
                           {"--calls", &job.calls, "Time each of the library's calls instead"},
                           {"--keep", &job.keep, "With --calls, leave the last checkpoint there"}});
    if (job.keep && !job.calls) throw std::runtime_error("--keep needs --calls");
    launcher::launch(job.flags, cli::make_model(job.model), {.snapshot = job.calls},
                     [&](AnyOptimizer& optimizer, const launcher::Ranks& ranks) { measure(job, optimizer, ranks); });
    rmdir(job.folder.c_str());  // if it is empty, now that the optimizer has removed its lock file
  });
}
