#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include <shardopt/checkpoint/block_reader.hpp>
#include <shardopt/checkpoint/run_folder.hpp>
#include <shardopt/core/hash.hpp>

namespace shardopt {

/// Told the bytes done and the bytes in all, now and then, by one thread at a time.
using Progress = std::function<void(std::size_t done, std::size_t total)>;

namespace detail {

inline constexpr const char* kBlockChecksumsKey = "xxh3_by_mib";

/// One of `count` consecutive parts of a sequence, of nearly equal length.
struct Stripe {
  std::size_t index, count;

  [[nodiscard]] std::size_t get_begin(std::size_t length) const { return length * index / count; }
  [[nodiscard]] std::size_t get_end(std::size_t length) const { return length * (index + 1) / count; }
};

/// Tensors in safetensors files: a checkpoint, or a published model, whose files then stand for ranks.
class Archive {
 public:
  static constexpr const char* kModelName = "model.safetensors";
  static constexpr const char* kIndexName = "model.safetensors.index.json";

  struct Range {
    std::size_t first, count;
  };
  /// By tensor, in order and apart.
  using Wanted = std::vector<std::vector<Range>>;

  static Archive of_checkpoint(const Path& folder) {
    Archive archive(folder, Manifest::read(folder), {});
    archive.add_to_fingerprint(archive.manifest_.checksum);
    archive.file_identity_ = InputFile(folder / Manifest::kFileName).identity;
    return archive;
  }

  /// The file of a model that `save_pretrained` has written to `directory`, of transformers or of PEFT.
  static std::optional<Path> find_model_file(const Path& directory) {
    for (const char* name : {kModelName, kIndexName, "adapter_model.safetensors"}) {
      if (is_present(directory / name)) return directory / name;
    }
    return std::nullopt;
  }

  /// `given` is a safetensors file, an index of several, or a folder with either under its usual name.
  static Archive of_model(const Path& given) {
    const Path path =
        std::filesystem::is_directory(given) ? find_model_file(given).value_or(given / kModelName) : given;
    Archive archive(path.parent_path(), {}, {path.filename()});
    std::map<std::string, std::string> file_of, metadata;
    if (path.extension() == ".json") about(path, [&] { file_of = archive.read_index(path); });
    archive.manifest_.ranks = archive.model_files_.size();
    for (std::size_t index = 0; const std::string& name : archive.model_files_) {
      const SafetensorsFile opened(archive.folder_ / name);
      archive.add_to_fingerprint(opened.record.header_checksum);
      archive.file_identity_ = extend_hash(archive.file_identity_, opened.file.identity);
      metadata.insert(opened.header.metadata.begin(), opened.header.metadata.end());
      for (const auto& [tensor, entry] : opened.header.entries) {
        const auto listed = file_of.find(tensor);
        if (path.extension() == ".json" && (listed == file_of.end() || listed->second != name)) continue;
        if (listed != file_of.end()) file_of.erase(listed);
        archive.manifest_.tensors.push_back({.name = tensor,
                                             .shape = entry.shape,
                                             .dtype = entry.dtype,
                                             .ranges = {{index, 1, elements_in(entry.shape)}}});
      }
      ++index;
    }
    archive.add_aliases(metadata);
    if (file_of.empty()) return archive;
    throw CheckpointError({(archive.folder_ / file_of.begin()->second).string(), " lacks ",
                           quote(file_of.begin()->first), ", which its index lists"});
  }

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] bool is_checkpoint() const { return !manifest_.files.empty(); }

  /// Equal for copies. A published model has no checksums, so this covers only its headers.
  [[nodiscard]] std::uint64_t fingerprint() const { return fingerprint_; }
  /// Equal only where the files are the same ones, and not copies.
  [[nodiscard]] std::uint64_t get_file_identity() const { return file_identity_; }

  /// Finds the wanted elements of a field in the files. It also checks the headers of every `stride`th file from
  /// `first_checked` on, needed or not.
  [[nodiscard]] std::vector<Excerpt> locate(std::size_t field, const Wanted& wanted, std::size_t first_checked = 0,
                                            std::size_t stride = 1) const {
    std::vector<Excerpt> excerpts;
    for (std::size_t rank = 0; rank < manifest_.ranks; ++rank) {
      const std::vector<Piece> pieces = pieces_with(rank, wanted);
      if (pieces.empty() && (!is_checkpoint() || rank % stride != first_checked)) continue;
      if (Excerpt file = locate_pieces(field, rank, pieces); !file.runs.empty()) excerpts.push_back(std::move(file));
    }
    return excerpts;
  }

  /// Like `locate`, but only the elements that start in one stripe of the field's blocks. It opens no other file.
  [[nodiscard]] std::vector<Excerpt> locate_stripe(std::size_t field, const Wanted& ranges, Stripe stripe) const {
    // Each file is cut into `stripe.count` slices, and a stripe has as many consecutive slices as there are files.
    const std::size_t first_slice = stripe.index * manifest_.ranks, end_slice = first_slice + manifest_.ranks;
    std::vector<Excerpt> files;
    for (std::size_t rank = first_slice / stripe.count; rank * stripe.count < end_slice; ++rank) {
      Excerpt file = locate_pieces(field, rank, pieces_with(rank, ranges));
      const std::size_t block_count = divide_up(file.record.bytes - file.start, kBlockBytes);
      const auto get_offset = [&](std::size_t slice) {
        const std::size_t index =
            std::clamp(slice, rank * stripe.count, (rank + 1) * stripe.count) - rank * stripe.count;
        return file.start + Stripe{index, stripe.count}.get_begin(block_count) * kBlockBytes;
      };
      for (ElementRun& run : file.runs) run = run.clip({get_offset(first_slice), get_offset(end_slice)});
      std::erase_if(file.runs, [](const ElementRun& run) { return run.bytes.begin == run.bytes.end; });
      if (!file.runs.empty()) files.push_back(std::move(file));
    }
    return files;
  }

  /// Reads all of a field, and checks its checksums.
  void read(std::size_t field, const ElementVisitor& visit, const ByteVisitor& visit_bytes = {}) const {
    Wanted all;
    for (const StoredTensor& tensor : manifest_.tensors)
      all.push_back({{0, field == 0 || tensor.has_moments ? tensor.elements() : 0}});
    BlockReader::read(locate(field, all), visit, visit_bytes);
  }

 private:
  static constexpr std::size_t kMaxIndexBytes = 100'000'000;

  struct Piece {
    std::size_t tensor;
    Range range;
    std::size_t first_in_entry;
  };

  Archive(Path folder, Manifest manifest, std::vector<std::string> model_files)
      : folder_(std::move(folder)), manifest_(std::move(manifest)), model_files_(std::move(model_files)) {}

  void add_to_fingerprint(std::string_view bytes) {
    fingerprint_ = extend_hash(fingerprint_, XXH3_64bits(bytes.data(), bytes.size()));
  }

  // `consolidate` and safetensors' `save_model` store a tied tensor once, and map its other names to the stored one.
  void add_aliases(const std::map<std::string, std::string>& metadata) {
    std::map<std::string_view, StoredTensor*> tensors;
    for (StoredTensor& tensor : manifest_.tensors) tensors[tensor.name] = &tensor;
    for (const auto& [alias, name] : metadata) {
      if (alias != "format" && !tensors.contains(alias) && tensors.contains(name))
        tensors[name]->aliases.push_back(alias);
    }
  }

  [[nodiscard]] Excerpt locate_pieces(std::size_t field, std::size_t rank, const std::vector<Piece>& pieces) const {
    const SafetensorsFile opened = open(field, rank);
    std::vector<ElementRun> runs;
    about(opened.file.path(), [&] {
      for (const Piece& piece : pieces) runs.push_back(run_of(piece, field, opened));
    });
    std::sort(runs.begin(), runs.end(),
              [](const ElementRun& a, const ElementRun& b) { return a.bytes.begin < b.bytes.begin; });
    return {opened.file.path(),
            opened.record,
            field,
            opened.data_start / kFileAlignment * kFileAlignment,
            std::string(checksums_of(opened)),
            std::move(runs)};
  }

  std::map<std::string, std::string> read_index(const Path& path) {
    std::map<std::string, std::string> file_of = parse_json(read_text(path, kMaxIndexBytes)).at("weight_map");
    std::set<std::string> names;
    for (const auto& [tensor, name] : file_of) {
      if (name.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
        throw Malformed({quote(name), " is not a file of its own folder"});
      names.insert(name);
    }
    model_files_.assign(names.begin(), names.end());
    return file_of;
  }

  [[nodiscard]] SafetensorsFile open(std::size_t field, std::size_t rank) const {
    if (!is_checkpoint()) return SafetensorsFile(folder_ / model_files_[rank]);
    SafetensorsFile opened(folder_ / Manifest::file_name(field, rank));
    if (opened.record != manifest_.files.at(Manifest::file_name(field, rank))) {
      throw CheckpointError(
          {opened.file.path(),
           " is damaged, or belongs to another checkpoint: its size or header is not the one in the manifest"});
    }
    if (opened.data_start % kFileAlignment != 0 ||
        checksums_of(opened).size() != divide_up(opened.header.data_bytes, kBlockBytes) * kChecksumLetters) {
      throw CheckpointError({opened.file.path(), " does not have a checksum for each block"});
    }
    return opened;
  }

  [[nodiscard]] std::string_view checksums_of(const SafetensorsFile& opened) const {
    const auto found = opened.header.metadata.find(kBlockChecksumsKey);
    return is_checkpoint() && found != opened.header.metadata.end() ? std::string_view(found->second) : "";
  }

  // A rank's entry for a tensor holds its parts of that tensor, end to end.
  [[nodiscard]] std::vector<Piece> pieces_with(std::size_t rank, const Wanted& wanted) const {
    std::vector<Piece> pieces;
    for (std::size_t tensor = 0; tensor < wanted.size(); ++tensor) {
      auto range = wanted[tensor].begin();
      std::size_t run_start = 0, in_entry = 0;
      for (const StoredTensor::Run& run : manifest_.tensors[tensor].ranges) {
        const std::size_t begin =
            std::exchange(run_start, run_start + run.ranks * run.count) + (rank - run.first_rank) * run.count;
        if (rank < run.first_rank || rank >= run.first_rank + run.ranks) continue;
        while (range != wanted[tensor].end() && range->first + range->count <= begin) ++range;
        for (auto each = range; each != wanted[tensor].end() && each->first < begin + run.count; ++each) {
          const std::size_t low = std::max(begin, each->first);
          const std::size_t high = std::min(begin + run.count, each->first + each->count);
          if (low < high) pieces.push_back({tensor, {low, high - low}, in_entry + low - begin});
        }
        in_entry += run.count;
      }
    }
    return pieces;
  }

  [[nodiscard]] ElementRun run_of(const Piece& piece, std::size_t field, const SafetensorsFile& opened) const {
    const StoredTensor& tensor = manifest_.tensors[piece.tensor];
    const auto found = opened.header.entries.find(tensor.name);
    const std::string dtype = field == 0 ? tensor.dtype : "F32";
    const std::optional<std::size_t> bit_count = find_dtype_bits(dtype);
    if (!bit_count) throw Malformed({quote(tensor.name), " has the unknown dtype ", quote(dtype)});
    if (found == opened.header.entries.end() || found->second.dtype != dtype ||
        piece.first_in_entry + piece.range.count > elements_in(found->second.shape)) {
      throw Malformed({"it lacks its part of ", quote(tensor.name), " as ", dtype});
    }
    const auto get_offset = [&](std::size_t index) { return index * *bit_count / 8; };
    const std::size_t start = opened.data_start + found->second.bytes.begin;
    const std::optional<Format> format = format_of(dtype);
    return {piece.tensor,
            format ? piece.range.first : get_offset(piece.range.first),
            {start + get_offset(piece.first_in_entry), start + get_offset(piece.first_in_entry + piece.range.count)},
            format};
  }

  Path folder_;
  Manifest manifest_;
  std::vector<std::string> model_files_;
  std::uint64_t fingerprint_ = 0, file_identity_ = 0;
};

}  // namespace detail

/// Reads every byte of a checkpoint, or of a run's newest, and throws an error that names the first bad file.
inline Manifest verify_checkpoint(const Path& path, const Progress& progress = {}) {
  const detail::Archive archive = detail::Archive::of_checkpoint(find_checkpoint(path));
  const Manifest& manifest = archive.manifest();
  std::size_t done = 0, total = 0;
  for (const auto& [name, file] : manifest.files) total += file.bytes;
  const auto report_progress = [&](std::size_t byte_count) {
    if (progress) progress(done += byte_count, total);
  };
  for (std::size_t field = 0; field <= manifest.moments; ++field) {
    archive.read(
        field, [&](std::size_t, std::size_t, std::size_t, ConstElements values) { report_progress(values.bytes()); },
        [&](std::size_t, std::size_t, std::span<const std::byte> bytes) { report_progress(bytes.size()); });
  }
  manifest.metadata.read_all();
  return manifest;
}

}  // namespace shardopt
