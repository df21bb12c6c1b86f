#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include <shardopt/basic_optimizer.hpp>
#include <shardopt/checkpoint/buffer_conversion.hpp>
#include <shardopt/checkpoint/buffers.hpp>
#include <shardopt/checkpoint/striped_verification.hpp>
#include <shardopt/checkpoint/tied_copies.hpp>
#include <shardopt/engine/parts.hpp>

namespace shardopt {

struct LoadOptions {
  bool weights_only = false;  ///< leaves moments, step counts, groups, loss scale and rounding seed as they are
  bool keep_groups = false;   ///< leaves the groups as they are
  Tolerance allow{};
  Rename rename{};
  Stream stream{};
};

struct LoadReport {
  Path path;                  ///< of what was loaded
  RankMetadata metadata{};    ///< by the rank that saved it
  Differences differences{};  ///< that were allowed
};

namespace detail {

/// Brings one rank's ranges from an archive into its shards.
class Loader {
 public:
  /// Finds all that can be wrong, and changes nothing.
  Loader(Parts& parts, Archive archive, const Path& path, const LoadOptions& options)
      : parts_(parts),
        archive_(std::move(archive)),
        path_(path),
        options_(options),
        matching_(buffers_.get_extended_model(), manifest().tensors, options.rename, count_required_tensors()) {
    matching_.check(path, options.allow);
    if (!options.weights_only) check_rule();
    if (!options.weights_only && !options.keep_groups) read_groups();
    // One stored tensor fills several where a tie has been undone.
    for (std::size_t index = 0; index < buffers_.get_extended_model().tensors().size(); ++index) {
      const std::optional<std::size_t> source = matching_.source({index});
      if (!source) continue;
      if (index >= parts.model.tensors().size() || !format_of(manifest().tensors[*source].dtype)) {
        add_whole_tensor({index}, *source);
        continue;
      }
      auto round = std::find_if(rounds_.begin(), rounds_.end(), [&](const Round& each) { return !each[*source]; });
      (round != rounds_.end() ? *round : rounds_.emplace_back(manifest().tensors.size()))[*source] = TensorId{index};
    }
  }

  [[nodiscard]] bool fills_everything() const {
    for (std::size_t index = 0; index < parts_.model.tensors().size(); ++index) {
      if (!matching_.source({index})) return false;
    }
    return true;
  }

  [[nodiscard]] LoadReport report() const { return {path_, manifest().metadata, matching_.differences()}; }

  /// A hash of all that must be the same on every rank.
  [[nodiscard]] std::uint64_t identity() const {
    std::uint64_t hash =
        extend_hash(archive_.fingerprint(), (options_.weights_only ? 1U : 0U) + (options_.keep_groups ? 2U : 0U));
    for (std::size_t index = 0; index < buffers_.get_extended_model().tensors().size(); ++index)
      hash = extend_hash(hash, matching_.source({index}).value_or(SIZE_MAX));
    return extend_hash(hash, buffers_.compute_hash());
  }

  /// Collective. The first pass over the data.
  void verify() {
    parts_.consensus.together<CheckpointError>([&] {
      excerpts_ = locate(std::nullopt);
      read_metadata();
      about(path_, [&] { read_and_convert_whole_tensors(); });
    });
    compare_whole_tensors();
    const std::optional<Stripe> stripe = verification_.emplace(parts_.consensus, archive_, excerpts_).get_stripe();
    std::uint64_t checksum = 0;
    parts_.consensus.together<CheckpointError>([&] {
      const auto check = [&](std::size_t field, std::size_t tensor, std::size_t first, ConstElements values) {
        if (field == 0) check_weights(parts_.model.tensors()[tensor], values);
        checksum += compute_checksum(field, tensor, first, values);
      };
      stripe ? BlockReader::read(locate(stripe), check) : BlockReader::read(excerpts_, check);
      check_tied_copies(archive_, path_, matching_, {parts_.channel.rank(), parts_.plan.layout.ranks()});
    });
    if (!stripe) return;
    verification_->compare_copies(path_, checksum);
    for (Excerpt& file : excerpts_) file.checksums.clear();
  }

  /// Collective, after `verify`.
  void load() const {
    std::uint64_t checksum = 0;
    parts_.consensus.together<CheckpointError>([&] {
      BlockReader::read(excerpts_, [&](std::size_t field, std::size_t tensor, std::size_t first, ConstElements values) {
        checksum += compute_checksum(field, tensor, first, values);
        parts_.access.import_range(field, {tensor}, first, values);
      });
      import_whole_tensors();
      if (!options_.weights_only) restore_counters_and_groups();
    });
    if (verification_->get_stripe()) verification_->compare_passes(path_, checksum, parts_.plan.layout.ranks());
  }

 private:
  using Round = std::vector<std::optional<TensorId>>;  // by stored tensor

  // A buffer, or a frozen tensor whose stored dtype is not a Format. Every rank reads all of it, once.
  struct WholeTensor {
    TensorId tensor;  // in the extended model
    std::size_t stored_index;
    std::string dtype;
    bool rounds_integers = false;
    std::vector<std::byte> bytes{};
  };

  [[nodiscard]] const Manifest& manifest() const { return archive_.manifest(); }
  [[nodiscard]] std::size_t fields() const { return options_.weights_only ? 1 : 1 + manifest().moments; }

  // Version 1 has no buffers, and a published model omits those that its code computes.
  [[nodiscard]] std::size_t count_required_tensors() const {
    const bool has_all_buffers = archive_.is_checkpoint() && manifest().version >= 2;
    return (has_all_buffers ? buffers_.get_extended_model() : parts_.model).tensors().size();
  }

  void add_whole_tensor(TensorId tensor, std::size_t stored_index) {
    const std::size_t first_buffer = parts_.model.tensors().size();
    const TensorSpec& spec = buffers_.get_extended_model()[tensor];
    if (!spec.frozen) {
      throw CheckpointError({path_.string(), ": ", quote(manifest().tensors[stored_index].name), " has the dtype ",
                             manifest().tensors[stored_index].dtype, ", but a trained tensor needs F32, BF16 or F16"});
    }
    if (tensor.index < first_buffer) {
      whole_tensors_.push_back({tensor, stored_index, dtype_of(parts_.plan.layout.formats_of(spec).weight)});
      return;
    }
    const ModelBuffer& buffer = buffers_.get_buffers()[tensor.index - first_buffer];
    whole_tensors_.push_back({tensor, stored_index, buffer.dtype, buffer.rounds_integers});
  }

  void read_and_convert_whole_tensors() {
    if (whole_tensors_.empty()) return;
    std::vector<std::size_t> indices(whole_tensors_.size());
    std::ranges::transform(whole_tensors_, indices.begin(), &WholeTensor::stored_index);
    const auto contents = read_whole_tensors(archive_, indices, {parts_.channel.rank(), parts_.plan.layout.ranks()});
    for (WholeTensor& whole : whole_tensors_) {
      const StoredTensor& stored = manifest().tensors[whole.stored_index];
      whole.bytes =
          convert_buffer(stored.name, contents[whole.stored_index], stored.dtype, whole.dtype, whole.rounds_integers);
    }
  }

  // Collective. The ranks' copies of a published model may differ.
  void compare_whole_tensors() const {
    if (whole_tensors_.empty()) return;
    std::uint64_t hash = 0;
    for (const WholeTensor& whole : whole_tensors_)
      hash = extend_hash(hash, XXH3_64bits(whole.bytes.data(), whole.bytes.size()));
    parts_.consensus.check_equal(hash, join({"the copies of ", path_.string(), " have different buffers"}));
  }

  void import_whole_tensors() const {
    const std::size_t first_buffer = parts_.model.tensors().size();
    for (const WholeTensor& whole : whole_tensors_) {
      if (whole.tensor.index >= first_buffer) {
        buffers_.import_buffer(whole.tensor.index - first_buffer, whole.bytes);
        continue;
      }
      const ConstElements values{whole.bytes.data(), parts_.model.elements(whole.tensor),
                                 parts_.plan.layout.formats_of(parts_.model[whole.tensor]).weight};
      for (const Archive::Range& range : own_ranges(whole.tensor))
        parts_.access.import_range(0, whole.tensor, range.first, values.slice(range.first, range.count));
    }
  }

  // Between them, the ranks check every file. Each has rank 0's value and its own, even if the checkpoint is pruned.
  void read_metadata() const {
    const RankMetadata& metadata = manifest().metadata;
    if (metadata.empty()) return;
    metadata.at(0);
    for (std::size_t rank = parts_.consensus.rank() % metadata.size(); rank < metadata.size();
         rank += parts_.consensus.get_rank_count())
      metadata.at(rank);
  }

  [[nodiscard]] std::uint64_t compute_checksum(std::size_t field, std::size_t tensor, std::size_t first,
                                               ConstElements values) const {
    return verification_->get_stripe() ? compute_element_checksum(extend_hash(field, tensor), first, values) : 0;
  }

  void check_weights(const TensorSpec& spec, ConstElements values) {
    if (!archive_.is_checkpoint() && !spec.frozen && count_not_finite(values) > 0)
      throw CheckpointError({path_.string(), ": ", quote(spec.name), " holds an infinity or a NaN"});
    if (parts_.plan.layout.formats_of(spec).weight == Format::Fp16 &&
        has_fp16_overflow(values, converter_.convert(values, Format::Fp16))) {
      throw CheckpointError({path_.string(), ": ", quote(spec.name),
                             " has values too large for fp16; use bf16, or set keep_fp32 for it"});
    }
  }

  void restore_counters_and_groups() const {
    std::vector<kernels::TensorRecord> records = parts_.verdict.fetch_records(0, parts_.plan.layout.tensor_count());
    for (std::size_t index = 0; index < records.size(); ++index) {
      const std::optional<std::size_t> source = matching_.source({index});
      if (!source) continue;
      records[index].steps = manifest().tensors[*source].steps;
      if (!manifest().tensors[*source].has_moments) clear_moments({index});
    }
    parts_.verdict.restore(manifest().ledger, manifest().scales_loss, records);
    if (const std::optional<std::uint32_t> seed = manifest().rounding_seed)
      parts_.states.set_rounding_seed(parts_.channel, parts_.model, *seed);
    for (GroupId group = 0; group < groups_.size(); ++group) parts_.groups.set(group, groups_[group]);
  }

  void check_rule() const {
    if (manifest().rule == parts_.groups.rule() && manifest().moments == parts_.plan.sharding.moments) return;
    throw CheckpointError({path_.string(), " holds the state of the rule ", quote(manifest().rule), ", not of ",
                           quote(parts_.groups.rule()), "; load it with weights_only"});
  }

  void read_groups() {
    if (manifest().groups.size() != parts_.plan.sharding.group_count) {
      throw CheckpointError({path_.string(), " has ", manifest().groups.size(), " groups and the optimizer ",
                             parts_.plan.sharding.group_count, "; load it with keep_groups"});
    }
    for (std::size_t index = 0; const TensorSpec& spec : parts_.model.tensors()) {
      const std::optional<std::size_t> source = matching_.source({index++});
      if (!source || spec.frozen || !manifest().tensors[*source].has_moments ||
          manifest().tensors[*source].group == spec.group)
        continue;
      throw CheckpointError({path_.string(), " has ", quote(spec.name), " in group ", manifest().tensors[*source].group,
                             " and the model in group ", spec.group, "; load it with keep_groups"});
    }
    for (const auto& stored : manifest().groups) {
      for (Setting& setting : groups_.emplace_back(parts_.groups.get(groups_.size())).all()) {
        if (const auto found = stored.find(std::string(setting.name)); found != stored.end())
          setting.value = found->second;
        setting.check<CheckpointError>(path_.string() + ": in a group, ");
      }
    }
  }

  [[nodiscard]] std::vector<Archive::Range> own_ranges(TensorId tensor) const {
    const Layout& layout = parts_.plan.layout;
    const std::size_t elements = parts_.model.elements(tensor);
    std::vector<Archive::Range> ranges;
    layout.for_each_bucket(tensor, 0, elements, [&](std::size_t bucket) {
      const OwnedRange own = layout.owned(bucket, parts_.channel.rank(), tensor, 0, elements);
      if (own.count > 0) ranges.push_back({own.first, own.count});
    });
    return ranges;
  }

  // This rank's own elements, or a stripe of all ranks' elements.
  [[nodiscard]] std::vector<Excerpt> locate(const std::optional<Stripe>& stripe) const {
    std::vector<Excerpt> files;
    for (std::size_t field = 0; field < fields(); ++field) {
      for (const Round& round : rounds_) {
        for (Excerpt& file : locate(field, round, stripe)) {
          for (ElementRun& run : file.runs) run.tensor = round[run.tensor]->index;
          files.push_back(std::move(file));
        }
      }
    }
    return files;
  }

  [[nodiscard]] std::vector<Excerpt> locate(std::size_t field, const Round& round,
                                            const std::optional<Stripe>& stripe) const {
    Archive::Wanted wanted(round.size());
    for (std::size_t stored = 0; stored < round.size(); ++stored) {
      if (!round[stored]) continue;
      if (field > 0 && (!manifest().tensors[stored].has_moments || parts_.model[*round[stored]].frozen)) continue;
      wanted[stored] =
          stripe ? std::vector<Archive::Range>{{0, parts_.model.elements(*round[stored])}} : own_ranges(*round[stored]);
    }
    if (stripe) return archive_.locate_stripe(field, wanted, *stripe);
    // Between them, the ranks also look at the files that none of them needs.
    return archive_.locate(field, wanted, parts_.channel.rank(), parts_.plan.layout.ranks());
  }

  // For a tensor that was frozen when it was saved.
  void clear_moments(TensorId tensor) const {
    if (parts_.model[tensor].frozen) return;
    for (const Archive::Range& range : own_ranges(tensor)) {
      const std::vector<float> zeros(range.count);
      for (std::size_t field = 1; field < fields(); ++field)
        parts_.access.import_range(field, tensor, range.first, elements_of(zeros.data(), zeros.size()));
    }
  }

  Parts& parts_;
  Archive archive_;
  Path path_;
  const LoadOptions& options_;
  BufferSet buffers_{parts_};
  Matching matching_;
  std::vector<WholeTensor> whole_tensors_;
  std::vector<GroupSettings> groups_;
  std::vector<Round> rounds_{Round(manifest().tensors.size())};
  std::vector<Excerpt> excerpts_;  // which name the model's tensors
  std::optional<StripedVerification> verification_;
  FormatConverter converter_;
};

/// `allow.unexpected` is meant for masks and the like. A model that is exported without these computes other outputs.
inline void warn_about_dropped_statistics(const LoadReport& report) {
  std::string names;
  for (const std::string& name : report.differences.unexpected) {
    if (name.ends_with("running_mean") || name.ends_with("running_var")) names += " " + name;
  }
  if (names.empty()) return;
  std::fprintf(
      stderr,
      "shardopt: checkpoints and exports will lack these statistics of %s; declare them with set_model_buffers, "
      "or ignore them with rename:%s\n",
      report.path.c_str(), names.c_str());
}

/// Reads everything twice, so that whatever is wrong with it is found before any state changes.
inline LoadReport load(Parts& parts, const Path& path, Archive (*open)(const Path&), const LoadOptions& options) {
  std::optional<Loader> loader;
  std::uint64_t identity = 0;
  parts.consensus.together<CheckpointError>(
      [&] { identity = loader.emplace(parts, open(path), path, options).identity(); });
  parts.consensus.together<UsageError>([&] {
    parts.check_between_steps("loading");
    parts.gatherer.check_no_lease("loading");
    if (!loader->fills_everything()) parts.check_initialized("a load that leaves tensors out");
  });
  const std::vector<std::uint64_t> identities = parts.consensus.gather(identity);
  if (std::adjacent_find(identities.begin(), identities.end(), std::not_equal_to{}) != identities.end()) {
    throw MismatchError({"ranks load different checkpoints or models, or with different options"});
  }
  loader->verify();
  if (parts.consensus.rank() == 0) warn_about_dropped_statistics(loader->report());
  parts.replace_state("loading", options.weights_only ? Parts::Scope::Weights : Parts::Scope::Everything,
                      options.stream, [&] { loader->load(); });
  return loader->report();
}

}  // namespace detail

/// Collective, between steps. Loads a checkpoint, or the newest in a run's folder, whatever it was saved with.
/// It stands in for `initialize`.
template <class Weight, class Gradient>
LoadReport load_checkpoint(BasicOptimizer<Weight, Gradient>& optimizer, const Path& path,
                           const LoadOptions& options = {}) {
  detail::Parts& parts = detail::EngineAccess::of(optimizer)->parts();
  const auto lock = parts.lock_intact();
  Path found;
  parts.consensus.together<CheckpointError>([&] { found = find_checkpoint(path); });
  return detail::load(parts, found, detail::Archive::of_checkpoint, options);
}

/// Collective, between steps. Loads the weights of a safetensors model: a file, an index, or a folder with either.
template <class Weight, class Gradient>
LoadReport load_pretrained(BasicOptimizer<Weight, Gradient>& optimizer, const Path& path, LoadOptions options = {}) {
  detail::Parts& parts = detail::EngineAccess::of(optimizer)->parts();
  const auto lock = parts.lock_intact();
  options.weights_only = true;
  return detail::load(parts, path, detail::Archive::of_model, options);
}

}  // namespace shardopt
