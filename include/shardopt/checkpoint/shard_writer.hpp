#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <shardopt/checkpoint/archive.hpp>
#include <shardopt/checkpoint/block_writer.hpp>
#include <shardopt/engine/parts.hpp>

namespace shardopt::detail {

/// The manifest without its files, buffers and metadata. It waits for the last step.
inline Manifest describe_state(Parts& parts) {
  const Layout& layout = parts.plan.layout;
  Manifest manifest{.ranks = layout.ranks(),
                    .rule = std::string(parts.groups.rule()),
                    .moments = parts.plan.sharding.moments,
                    .ledger = parts.verdict.latest().ledger,
                    .scales_loss = parts.plan.sharding.layout.formats.scales_loss(),
                    .weight_dtype = dtype_of(parts.plan.sharding.layout.formats.weight)};
  if (parts.plan.sharding.layout.formats.moment != Format::Fp32)
    manifest.rounding_seed = parts.states.get_rounding_seed();
  for (GroupId group = 0; group < parts.plan.sharding.group_count; ++group) {
    auto& values = manifest.groups.emplace_back();
    for (const Setting& setting : parts.groups.get(group).all()) values.emplace(setting.name, setting.value);
  }
  const std::vector<kernels::TensorRecord> records = parts.verdict.fetch_records(0, layout.tensor_count());
  for (const TensorSpec& spec : parts.model.tensors()) {
    const TensorId id{manifest.tensors.size()};
    StoredTensor& tensor = manifest.tensors.emplace_back(
        StoredTensor{.name = spec.name,
                     .shape = spec.shape,
                     .dtype = dtype_of(spec.frozen ? layout.formats_of(spec).weight : Format::Fp32),
                     .has_moments = !spec.frozen,
                     .group = spec.group,
                     .steps = records[id.index].steps,
                     .keep_fp32 = spec.keep_fp32});
    for (std::size_t first = 0, end = parts.model.elements(id); first < end;) {
      const std::size_t bucket = layout.bucket_at(id, first);
      const std::size_t rank = layout.owner_of(id, first);
      const std::size_t count = layout.owned(bucket, rank, id, first, end).count;
      const bool is_whole_shard = count == layout.buckets()[bucket].shard_elements;
      const std::size_t ranks = is_whole_shard ? std::min(layout.ranks() - rank, (end - first) / count) : 1;
      tensor.ranges.push_back({rank, ranks, count});
      first += ranks * count;
    }
  }
  for (const auto& [name, id] : parts.model.names()) {
    if (name != parts.model[id].name) manifest.tensors[id.index].aliases.push_back(name);
  }
  return manifest;
}

/// Writes one rank's file for each field.
class ShardWriter {
 public:
  /// Gives a field's bytes, in order, to a sink.
  using Source = std::function<void(std::size_t field, const ByteSink&)>;

  /// `buffer_bytes` are those of the manifest's buffers, which follow the weights.
  ShardWriter(const Parts& parts, const Manifest& manifest, std::vector<std::byte> buffer_bytes)
      : rank_(parts.channel.rank()), headers_(1 + manifest.moments), buffer_bytes_(std::move(buffer_bytes)) {
    const Layout& layout = parts.plan.layout;
    std::vector<std::size_t> counts(layout.tensor_count());
    for (std::size_t bucket = 0; bucket < layout.buckets().size(); ++bucket) {
      for (const OwnedRange& range : layout.owned(bucket, rank_)) counts[range.tensor.index] += range.count;
    }
    for (const Block& block : layout.blocks()) {
      for (const TensorId id : block.tensors) {
        const StoredTensor& tensor = manifest.tensors[id.index];
        for (std::size_t field = 0; counts[id.index] > 0 && field < (tensor.has_moments ? headers_.size() : 1);
             ++field) {
          headers_[field].add(tensor.name, field == 0 ? tensor.dtype : "F32", {counts[id.index]});
        }
      }
    }
    for (const StoredTensor& tensor : manifest.tensors) {
      if (tensor.is_buffer && tensor.elements() > 0) headers_[0].add(tensor.name, tensor.dtype, {tensor.elements()});
    }
  }

  [[nodiscard]] std::size_t fields() const { return headers_.size(); }
  /// What the source gives for a field.
  [[nodiscard]] std::size_t data_bytes(std::size_t field) const {
    return headers_[field].data_bytes - (field == 0 ? buffer_bytes_.size() : 0);
  }

  /// Returns the files, which have temporary names until `commit_files`.
  [[nodiscard]] std::deque<File> write(const Path& folder, const Source& source) {
    std::deque<File> files;
    BlockWriter writer(headers_[0].data_bytes);
    for (std::size_t field = 0; field < headers_.size(); ++field) {
      SafetensorsHeader& header = headers_[field];
      // The checksums are filled in later, as encoding the header again would be slow for very many tensors.
      header.metadata[kBlockChecksumsKey].assign(divide_up(header.data_bytes, kBlockBytes) * kChecksumLetters, '0');
      std::string text = header.encode();
      const std::size_t data_start = text.size();

      const File& file = files.emplace_back(create_file(folder / (Manifest::file_name(field, rank_) + kPartialSuffix)));
      // Direct writes that extend a file take turns. If this fails, so will they, or it is merely not supported.
      static_cast<void>(fallocate(file.descriptor(), 0, 0,
                                  static_cast<off_t>(round_up(data_start + header.data_bytes, kFileAlignment))));
      writer.begin(file, data_start);
      source(field, [&](std::span<const std::byte> bytes) { writer.append(bytes); });
      if (field == 0) writer.append(buffer_bytes_);
      header.metadata[kBlockChecksumsKey] = writer.finish();
      header.update_metadata(text);
      file.write(0, std::as_bytes(std::span(text)));
    }
    return files;
  }

  /// Gives the files their names once they are durable. A sync between two files would leave the disk idle.
  static void commit_files(const std::deque<File>& files) {
    for (const File& file : files) file.sync();
    for (const File& file : files) rename_file(file.path(), Path(file.path()).replace_extension());
  }

 private:
  std::size_t rank_;
  std::vector<SafetensorsHeader> headers_;  // by field
  std::vector<std::byte> buffer_bytes_;
};

}  // namespace shardopt::detail
