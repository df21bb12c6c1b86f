#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <shardopt/checkpoint/blocks.hpp>
#include <shardopt/core/dtypes.hpp>

static_assert(std::endian::native == std::endian::little, "shardopt: checkpoints need a little-endian target");

namespace shardopt::detail {

inline std::string dtype_of(Format format) {
  constexpr std::array kNames{"F32", "BF16", "F16"};
  return kNames[static_cast<std::size_t>(format)];
}

inline std::optional<Format> format_of(std::string_view dtype) {
  for (const Format format : {Format::Fp32, Format::Bf16, Format::Fp16}) {
    if (dtype == dtype_of(format)) return format;
  }
  return std::nullopt;
}

/// All of a safetensors file that comes before the data.
struct SafetensorsHeader {
  static constexpr std::size_t kLengthBytes = 8;
  static constexpr std::size_t kMaxJsonBytes = 100'000'000;
  static constexpr const char* kMetadataKey = "__metadata__";

  struct Entry {
    std::string dtype;
    Shape shape;
    ByteRange bytes;  ///< in the data
  };

  std::map<std::string, Entry, std::less<>> entries;
  std::map<std::string, std::string> metadata{{"format", "pt"}};
  std::size_t data_bytes = 0;

  /// Places a tensor after the others. Its elements must fill whole bytes.
  void add(const std::string& name, const std::string& dtype, const Shape& shape) {
    if (name == kMetadataKey) throw CheckpointError({"safetensors cannot hold a tensor named ", quote(name)});
    const std::size_t begin = std::exchange(data_bytes, data_bytes + count_bytes(dtype, elements_in(shape)).value());
    entries[name] = {dtype, shape, {begin, data_bytes}};
  }

  /// Padded so that the data is aligned for direct I/O.
  [[nodiscard]] std::string encode() const {
    Json json = Json::object();
    for (const auto& [name, entry] : entries) {
      Json& fields = json[name];
      fields["dtype"] = entry.dtype;
      fields["shape"] = entry.shape;
      fields["data_offsets"] = std::array{entry.bytes.begin, entry.bytes.end};
    }
    std::string bytes =
        std::string(kLengthBytes, '\0') + opening() + (entries.empty() ? "" : ",") + json.dump().substr(1);
    bytes.resize(round_up(bytes.size(), kFileAlignment), ' ');
    const std::uint64_t length = bytes.size() - kLengthBytes;
    if (length > kMaxJsonBytes)
      throw CheckpointError({"a safetensors header would pass its limit of ", kMaxJsonBytes, " bytes"});
    std::memcpy(bytes.data(), &length, kLengthBytes);
    return bytes;
  }

  /// Brings what `encode` gave up to date with metadata of the same length, which is quick however many entries follow.
  void update_metadata(std::string& encoded) const {
    const std::string text = opening();
    encoded.replace(kLengthBytes, text.size(), text);
  }

  static SafetensorsHeader decode(std::string_view text) {
    SafetensorsHeader header{.entries = {}, .metadata = {}};
    std::vector<std::pair<std::size_t, std::size_t>> ranges;
    const Json json = parse_json(text);
    for (const auto& [name, value] : members(json)) {
      if (name == kMetadataKey) {
        if (!value.is_null()) value.get_to(header.metadata);
        continue;
      }
      const Json& offsets = value.at("data_offsets");
      const Entry& entry =
          header.entries[name] = {value.at("dtype"),
                                  parse_shape(value.at("shape")),
                                  {whole_number(offsets.at(0), "an offset"), whole_number(offsets.at(1), "an offset")}};
      if (entry.bytes.end < entry.bytes.begin ||
          (find_dtype_bits(entry.dtype) &&
           entry.bytes.end - entry.bytes.begin != count_bytes(entry.dtype, elements_in(entry.shape)))) {
        throw Malformed({"the bytes of ", quote(name), " do not fit its shape"});
      }
      ranges.emplace_back(entry.bytes.begin, entry.bytes.end);
    }
    std::sort(ranges.begin(), ranges.end());
    for (const auto& [begin, end] : ranges) {
      if (begin != std::exchange(header.data_bytes, end))
        throw Malformed({"its tensors overlap or leave a gap at byte ", begin});
    }
    return header;
  }

 private:
  // The JSON up to the end of the metadata, which comes first.
  [[nodiscard]] std::string opening() const { return join({"{", quote(kMetadataKey), ":", Json(metadata).dump()}); }
};

/// Tells a safetensors file from others. In a checkpoint, the header holds the data's checksums.
struct FileRecord {
  std::size_t bytes = 0;
  std::string header_checksum{};

  bool operator==(const FileRecord&) const = default;
};

/// A file whose header has been read, which is much quicker than parsing it.
struct RawSafetensorsFile {
  InputFile file;
  std::string head{};  ///< all that comes before the data
  FileRecord record{};

  explicit RawSafetensorsFile(const Path& path) : file(path) {
    std::uint64_t length = 0;
    file.read(0, std::as_writable_bytes(std::span(&length, 1)));
    if (length > SafetensorsHeader::kMaxJsonBytes)
      throw CheckpointError({file.path(), ": it is not a safetensors file, or its header passes the limit of ",
                             SafetensorsHeader::kMaxJsonBytes, " bytes"});
    head = file.text(SafetensorsHeader::kLengthBytes + length);
    record = {file.bytes, checksum_of(head)};
  }
};

/// A file whose header has been parsed and checked.
struct SafetensorsFile : RawSafetensorsFile {
  std::size_t data_start = head.size();
  SafetensorsHeader header{};

  explicit SafetensorsFile(const Path& path) : RawSafetensorsFile(path) {
    about(path, [&] {
      header = SafetensorsHeader::decode(std::string_view(head).substr(SafetensorsHeader::kLengthBytes));
      if (data_start + header.data_bytes != file.bytes) {
        throw Malformed({"it has ", file.bytes, " bytes, but its header describes ", data_start + header.data_bytes});
      }
    });
  }
};

}  // namespace shardopt::detail
