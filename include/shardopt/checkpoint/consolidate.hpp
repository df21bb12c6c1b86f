#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <shardopt/checkpoint/archive.hpp>
#include <shardopt/checkpoint/conversion.hpp>
#include <shardopt/checkpoint/directory_locks.hpp>

namespace shardopt {

struct ConsolidateOptions {
  Format format = Format::Fp32;                 ///< of all but buffers, which keep their dtype, and `keep_fp32` tensors
  std::size_t max_shard_bytes = 5'000'000'000;  ///< a larger tensor gets a file of its own
  Progress progress{};
  /// A config.json to copy, or its directory. By default it is the one in the checkpoint's or the run's directory.
  Path config{};
  bool duplicate_tied = false;  ///< writes a tied tensor under each of its names
};

inline constexpr const char* kModelConfigName = "config.json";

namespace detail {

/// The text of the config.json that `consolidate` adds to `output_directory`, if any.
inline std::optional<std::string> read_model_config(const Path& checkpoint, const Path& output_directory,
                                                    const Path& config) {
  constexpr std::size_t kMaxBytes = 100'000'000;
  const Path target = output_directory / kModelConfigName;
  if (!config.empty()) {
    std::string text = read_text(std::filesystem::is_directory(config) ? config / kModelConfigName : config, kMaxBytes);
    if (!is_present(target)) return text;
    if (read_text(target, kMaxBytes) == text) return std::nullopt;
    throw CheckpointError({target.string(), " exists already, and differs from the one in ", config.string()});
  }
  if (is_present(target)) return std::nullopt;
  const Path directory = std::filesystem::canonical(checkpoint);
  const bool is_in_run = directory.filename().native().starts_with(kCheckpointPrefix);
  for (const Path& source : {directory, is_in_run ? directory.parent_path() : directory}) {
    if (is_present(source / kModelConfigName)) return read_text(source / kModelConfigName, kMaxBytes);
  }
  return std::nullopt;
}

inline std::string get_exported_dtype(const StoredTensor& tensor, Format format) {
  if (tensor.is_buffer) return tensor.dtype;
  return dtype_of(tensor.keep_fp32 ? Format::Fp32 : format);
}

/// The files of a model while they are written. They get their names only once all are whole.
class ModelWriter {
 public:
  ModelWriter(const std::vector<StoredTensor>& tensors, Path folder, const ConsolidateOptions& options)
      : folder_(std::move(folder)), places_(tensors.size()) {
    // The widest dtypes come first, so that every tensor is aligned for a reader that maps the file.
    std::vector<std::size_t> order(tensors.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](std::size_t left, std::size_t right) {
      return find_dtype_bits(get_exported_dtype(tensors[left], options.format)) >
             find_dtype_bits(get_exported_dtype(tensors[right], options.format));
    });
    for (const std::size_t index : order) {
      const StoredTensor& tensor = tensors[index];
      std::vector<std::string> names = tensor.aliases;
      names.insert(names.begin(), tensor.name);
      // transformers ties the head to the embedding, so it needs the embedding's name.
      std::stable_partition(names.begin(), names.end(),
                            [](const std::string& name) { return !name.starts_with("lm_head."); });
      for (const std::string& name : names) {
        if (options.duplicate_tied || name == names[0]) {
          places_[index].push_back(place(name, tensor, options));
        } else {
          headers_.back().metadata.emplace(name, names[0]);
        }
      }
    }
  }
  ModelWriter(const ModelWriter&) = delete;
  ModelWriter& operator=(const ModelWriter&) = delete;
  ~ModelWriter() {
    for (const Path& path : unpublished_) unlink(path.c_str());
  }

  [[nodiscard]] std::size_t data_bytes() const {
    std::size_t bytes = 0;
    for (const SafetensorsHeader& header : headers_) bytes += header.data_bytes;
    return bytes;
  }

  void begin(const std::optional<std::string>& config) {
    create_folders(folder_);
    lock_.emplace(folder_ / ".shardopt.consolidate.lock", LockFile::Owner::Object);
    // No other writer is running, so these are from one that was killed.
    for (const Path& stale :
         entries_matching(folder_, {"@(model*.safetensors?(.index.json)|config.json).+([0-9]).partial"}))
      remove_file(stale);
    for (const Path& taken : entries_matching(folder_, {"model?(-+([0-9])-of-+([0-9])).safetensors?(.index.json)"})) {
      throw CheckpointError({taken.string(), " exists already; remove it, or choose another folder"});
    }
    Json index{{"metadata", {{"total_size", data_bytes()}}}};
    for (const SafetensorsHeader& header : headers_) {
      const std::string name = headers_.size() == 1 ? Archive::kModelName
                                                    : join({"model-", zero_padded(names_.size() + 1, 5), "-of-",
                                                            zero_padded(headers_.size(), 5), ".safetensors"});
      data_starts_.push_back(start_file(name, header.encode()));
      for (const auto& [tensor, entry] : header.entries) index["weight_map"][tensor] = name;
    }
    if (headers_.size() > 1) start_file(Archive::kIndexName, index.dump(2) + "\n");
    if (config) start_file(kModelConfigName, *config);
  }

  /// Returns the bytes written, which include each alias's copy.
  std::size_t write(std::size_t tensor, std::size_t offset_in_tensor, std::span<const std::byte> bytes) {
    for (const Place& at : places_[tensor]) {
      const std::size_t offset = data_starts_[at.file] + at.offset + offset_in_tensor;
      const File& file = reopen(at.file);
      file.write(offset, bytes);
      // Starts the disk now, rather than at the sync. It is only a hint.
      if (bytes.size() >= kBlockBytes / 4)
        sync_file_range(file.descriptor(), static_cast<off_t>(offset), static_cast<off_t>(bytes.size()),
                        SYNC_FILE_RANGE_WRITE);
      // Another hint: drops what has reached the disk, so that a large model reuses a few pages of the cache.
      if ((cached_bytes_ += bytes.size()) < kMaxCachedBytes) continue;
      posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
      cached_bytes_ = 0;
    }
    return places_[tensor].size() * bytes.size();
  }

  std::vector<Path> publish() {
    std::vector<Path> published;
    for (std::size_t file = 0; file < names_.size(); ++file) reopen(file).sync();
    for (std::size_t file = 0; file < names_.size(); ++file) {
      rename_file(unpublished_[file], published.emplace_back(folder_ / names_[file]));
      unpublished_[file] = published.back();
    }
    sync_folder(folder_);
    unpublished_.clear();
    return published;
  }

 private:
  static constexpr std::size_t kMaxCachedBytes = 64 * kBlockBytes;

  struct Place {
    std::size_t file, offset;
  };

  Place place(const std::string& name, const StoredTensor& tensor, const ConsolidateOptions& options) {
    const std::string dtype = get_exported_dtype(tensor, options.format);
    const std::size_t used = headers_.back().data_bytes;
    if (used > 0 && used + count_bytes(dtype, tensor.elements()).value() > options.max_shard_bytes)
      headers_.emplace_back();
    const Place next{headers_.size() - 1, headers_.back().data_bytes};
    headers_.back().add(name, dtype, tensor.shape);
    return next;
  }

  std::size_t start_file(const std::string& name, const std::string& text) {
    const File file = create_file(folder_ / join({name, ".", getpid(), kPartialSuffix}));
    unpublished_.emplace_back(file.path());
    names_.push_back(name);
    file.write(0, std::as_bytes(std::span(text)));
    return text.size();
  }

  // One at a time, however many there are.
  const File& reopen(std::size_t file) {
    const Path& path = unpublished_[file];
    if (!open_ || open_->path() != path.native())
      open_.emplace(::open(path.c_str(), O_WRONLY | O_CLOEXEC), path, "open");
    return *open_;
  }

  Path folder_;
  std::optional<LockFile> lock_;
  std::vector<SafetensorsHeader> headers_{1};
  std::vector<std::vector<Place>> places_;  // by tensor
  std::vector<std::string> names_;
  std::vector<std::size_t> data_starts_;
  std::vector<Path> unpublished_;
  std::optional<File> open_;
  std::size_t cached_bytes_ = 0;
};

}  // namespace detail

/// Writes the weights of a checkpoint, or of a run's newest, as a Hugging Face safetensors model, and returns its
/// files. It streams, reads no moments, and overwrites nothing. A tied tensor is written once.
inline std::vector<Path> consolidate(const Path& checkpoint, const Path& out_folder,
                                     const ConsolidateOptions& options = {}) {
  const Path source = find_checkpoint(checkpoint);
  const detail::Archive archive = detail::Archive::of_checkpoint(source);
  detail::ModelWriter writer(archive.manifest().tensors, out_folder, options);
  writer.begin(detail::read_model_config(source, out_folder, options.config));
  const std::size_t total = writer.data_bytes();
  std::size_t done = 0;
  detail::FormatConverter converter;
  const auto write_bytes = [&](std::size_t tensor, std::size_t offset, std::span<const std::byte> bytes) {
    done += writer.write(tensor, offset, bytes);
    if (options.progress) options.progress(done, total);
  };
  const auto write_elements = [&](std::size_t /*field*/, std::size_t tensor, std::size_t first, ConstElements values) {
    const StoredTensor& stored = archive.manifest().tensors[tensor];
    const Format format = detail::format_of(detail::get_exported_dtype(stored, options.format)).value();
    const ConstElements converted = converter.convert(values, format);
    if (detail::has_fp16_overflow(values, converted)) {
      throw CheckpointError({detail::quote(stored.name), " has values too large for fp16; use bf16 or fp32"});
    }
    write_bytes(tensor, first * size_of(format), {converted.data, converted.bytes()});
  };
  archive.read(0, write_elements, write_bytes);
  return writer.publish();
}

}  // namespace shardopt
