#pragma once

// What docs/checkpoint-format.md describes.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <shardopt/checkpoint/rank_metadata.hpp>
#include <shardopt/checkpoint/safetensors.hpp>
#include <shardopt/core/setting.hpp>
#include <shardopt/kernels/verdict.hpp>
#include <shardopt/partition/layout.hpp>

namespace shardopt {

/// A tensor in a checkpoint or in a published model.
struct StoredTensor {
  /// The next `count` elements are with rank `first_rank`, the `count` after those with the next rank, and so on.
  struct Run {
    std::size_t first_rank, ranks, count;
  };

  std::string name;
  std::vector<std::string> aliases{};
  Shape shape{};
  std::string dtype = "F32";  ///< of the weights. Moments are always F32.
  bool has_moments = false;
  GroupId group = 0;
  std::uint64_t steps = 0;
  std::vector<Run> ranges{};
  bool keep_fp32 = false;
  bool is_buffer = false;  ///< it may have any dtype, and rank 0 has all of it

  [[nodiscard]] std::size_t elements() const { return detail::elements_in(shape); }

  /// Of the weights.
  [[nodiscard]] std::size_t get_byte_count() const {
    if (const std::optional<std::size_t> byte_count = detail::count_bytes(dtype, elements())) return *byte_count;
    throw detail::Malformed({detail::quote(name), " has the dtype ", detail::quote(dtype),
                             ", which is unknown, or in which its elements do not fill whole bytes"});
  }
};

struct Manifest {
  static constexpr std::string_view kFormat = "shardopt-checkpoint";
  static constexpr std::size_t kVersion = 2;
  static constexpr std::size_t kMaxBytes = std::size_t{1} << 28;
  static constexpr const char* kFileName = "manifest.json";

  std::size_t ranks = 0;
  std::string rule{};
  std::size_t moments = 0;
  kernels::Ledger ledger{};
  bool scales_loss = false;
  std::vector<std::map<std::string, double>> groups{};
  std::vector<StoredTensor> tensors{};
  std::map<std::string, detail::FileRecord> files{};
  RankMetadata metadata{};                       ///< the user's, by rank
  std::string checksum{};                        ///< of the text that it was decoded from
  std::size_t version = kVersion;                ///< of that text
  std::optional<std::string> weight_dtype{};     ///< of the working weights, if it is known
  std::optional<std::uint32_t> rounding_seed{};  ///< if the moments were rounded with one

  /// Field 0 is the weights, and the moments follow. Names are never read from a file, so none can lead out of the
  /// folder.
  static std::string file_name(std::size_t field, std::size_t rank) {
    return detail::join(
        {field == 0 ? "weights" : detail::join({"moment", field}), "-", detail::zero_padded(rank, 5), ".safetensors"});
  }

  static std::string get_metadata_file_name(std::size_t rank) {
    return detail::join({"metadata-", detail::zero_padded(rank, 5), ".json"});
  }

  [[nodiscard]] std::string encode() const {
    Json json{{"format", kFormat},
              {"version", kVersion},
              {"required_features", Json::array()},
              {"ranks", ranks},
              {"weight_dtype", weight_dtype ? Json(*weight_dtype) : Json()},
              {"rounding_seed", rounding_seed ? Json(*rounding_seed) : Json()},
              {"rule", rule},
              {"moments", moments},
              {"steps", ledger.steps},
              {"consecutive_skips", ledger.consecutive_skips},
              {"loss_scaler", nullptr},
              {"groups", groups},
              {"tensors", Json::array()},
              {"files", Json::object()},
              {"metadata", Json::array()}};
    for (std::size_t rank = 0; rank < metadata.size(); ++rank)
      json["metadata"].push_back(files.contains(get_metadata_file_name(rank)) ? Json() : metadata[rank]);
    if (scales_loss)
      json["loss_scaler"] = {{"scale", ledger.scaler.scale},
                             {"clean_steps", ledger.scaler.clean_steps},
                             {"overflows", ledger.scaler.overflows}};
    for (const StoredTensor& tensor : tensors) json["tensors"].push_back(encode_tensor(tensor));
    for (const auto& [name, file] : files)
      json["files"][name] = {{"bytes", file.bytes}, {"header_checksum", file.header_checksum}};
    const std::string rest = json.dump().substr(1) + "\n";
    if (rest.size() >= kMaxBytes - first_line_for("").size())
      throw CheckpointError({"the manifest would pass its limit of ", kMaxBytes, " bytes"});
    return first_line_for(rest) + rest;
  }

  /// `directory` has the metadata's files.
  static Manifest decode(std::string_view text, const Path& directory = {}) {
    const Json json = detail::parse_json(text);
    if (!json.contains("format") || json["format"] != kFormat)
      throw detail::Malformed({"it is not the manifest of a shardopt checkpoint"});
    decode_version(json);  // first, since a later version may have another checksum
    if (!text.starts_with(first_line_for(text.substr(text.find('\n') + 1))))
      throw detail::Malformed({"it does not match its checksum"});
    Manifest manifest = from_json(json, directory);
    manifest.checksum = json.at("checksum");
    return manifest;
  }

  static Manifest from_json(const Json& json, const Path& directory = {}) {
    using detail::whole_number;
    const std::size_t version = decode_version(json);
    if (version >= 2) check_required_features(json.at("required_features"));
    Manifest result{.ranks = whole_number(json.at("ranks"), "the number of ranks", Layout::kMaxRanks),
                    .rule = json.at("rule"),
                    .moments = whole_number(json.at("moments"), "the number of moments", 16),
                    .ledger = {whole_number(json.at("steps"), "the step count"),
                               whole_number(json.at("consecutive_skips"), "the skip count")},
                    .scales_loss = !json.at("loss_scaler").is_null(),
                    .groups = json.at("groups"),
                    .version = version};
    if (version >= 2 && !json.at("weight_dtype").is_null())
      result.weight_dtype = json["weight_dtype"].get<std::string>();
    if (version >= 2 && !json.at("rounding_seed").is_null())
      result.rounding_seed =
          static_cast<std::uint32_t>(whole_number(json["rounding_seed"], "the rounding seed", UINT32_MAX));
    if (result.scales_loss) result.ledger.scaler = decode_scaler(json["loss_scaler"]);
    for (const auto& [name, file] : detail::members(json.at("files"))) {
      result.files[name] = {whole_number(file.at("bytes"), "a file's size"), file.at("header_checksum")};
    }
    for (const Json& tensor : detail::items(json.at("tensors")))
      result.tensors.push_back(decode_tensor(tensor, result.ranks, version));
    const std::vector<Json>& values = detail::items(json.at("metadata"));
    std::map<std::size_t, std::pair<Path, detail::FileRecord>> metadata_files;
    for (std::size_t rank = 0; version >= 2 && rank < values.size(); ++rank) {
      if (const auto found = result.files.find(get_metadata_file_name(rank)); found != result.files.end())
        metadata_files[rank] = {directory / found->first, found->second};
    }
    result.check_consistency(metadata_files.size());
    result.metadata = RankMetadata(values, std::move(metadata_files));
    return result;
  }

  static Manifest read(const Path& folder) {
    const Path path = folder / kFileName;
    // Absolute, since the process may change its directory before it reads the metadata.
    return detail::about(path, [&] {
      return decode(detail::read_text(path, kMaxBytes), std::filesystem::absolute(path).parent_path());
    });
  }

 private:
  static std::string first_line_for(std::string_view rest) {
    return R"({"checksum":")" + detail::checksum_of(rest) + "\",\n";
  }

  static std::size_t decode_version(const Json& json) {
    const std::size_t version = detail::whole_number(json.at("version"), "the version");
    if (version >= 1 && version <= kVersion) return version;
    throw detail::Malformed({"it has format version ", version, ", and this release reads up to version ", kVersion});
  }

  // A feature may change the meaning of any other key, so this comes first. This release implements none.
  static void check_required_features(const Json& features) {
    std::string names;
    for (const Json& feature : detail::items(features))
      names += (names.empty() ? "" : ", ") + detail::quote(feature.get<std::string>());
    if (!names.empty()) throw detail::Malformed({"it requires features that this release does not implement: ", names});
  }

  static Json encode_tensor(const StoredTensor& tensor) {
    Json ranges = Json::array();
    for (const StoredTensor::Run& run : tensor.ranges) ranges.push_back({run.first_rank, run.ranks, run.count});
    return {{"name", tensor.name},
            {"aliases", tensor.aliases},
            {"shape", tensor.shape},
            {"dtype", tensor.dtype},
            {"has_moments", tensor.has_moments},
            {"keep_fp32", tensor.keep_fp32},
            {"is_buffer", tensor.is_buffer},
            {"group", tensor.group},
            {"steps", tensor.steps},
            {"ranges", ranges}};
  }

  static StoredTensor decode_tensor(const Json& json, std::size_t ranks, std::size_t version) {
    using detail::whole_number;
    StoredTensor tensor{json.at("name"),
                        json.at("aliases"),
                        detail::parse_shape(json.at("shape")),
                        json.at("dtype"),
                        json.at("has_moments"),
                        whole_number(json.at("group"), "a group"),
                        whole_number(json.at("steps"), "a step count")};
    tensor.keep_fp32 = version >= 2 && json.at("keep_fp32").get<bool>();
    tensor.is_buffer = version >= 2 && json.at("is_buffer").get<bool>();
    if (!tensor.is_buffer && !detail::format_of(tensor.dtype)) {
      throw detail::Malformed(
          {detail::quote(tensor.name), " has the dtype ", detail::quote(tensor.dtype), ", but is not a buffer"});
    }
    static_cast<void>(tensor.get_byte_count());  // which checks a buffer's dtype
    std::size_t left = tensor.elements();
    for (const Json& range : detail::items(json.at("ranges"))) {
      StoredTensor::Run run{};
      run.first_rank = whole_number(range.at(0), "a range's first rank", ranks);
      run.ranks = whole_number(range.at(1), "a range's number of ranks", ranks - run.first_rank);
      run.count = whole_number(range.at(2), "a range's length", run.ranks == 0 ? 0 : left / run.ranks);
      left -= run.ranks * run.count;
      tensor.ranges.push_back(run);
    }
    if (left != 0) throw detail::Malformed({"the ranges of ", detail::quote(tensor.name), " do not cover it"});
    const auto is_partial = [&](const StoredTensor::Run& run) {
      return run.first_rank != 0 || run.count != tensor.elements();
    };
    if (tensor.is_buffer && (tensor.has_moments || std::any_of(tensor.ranges.begin(), tensor.ranges.end(), is_partial)))
      throw detail::Malformed({"the buffer ", detail::quote(tensor.name), " has moments, or is not all with rank 0"});
    return tensor;
  }

  static kernels::LossScaler decode_scaler(const Json& json) {
    const auto count = [&](const char* key) {
      return static_cast<std::uint32_t>(detail::whole_number(json.at(key), key, UINT32_MAX - 1));
    };
    const double scale = json.at("scale");
    Setting{"the loss scale", scale, Setting::kPositive}.check<detail::Malformed>();
    return {static_cast<float>(scale), count("clean_steps"), count("overflows")};
  }

  void check_consistency(std::size_t metadata_file_count) const {
    bool lists_its_files = ranks > 0 && files.size() == ranks * (1 + moments) + metadata_file_count;
    for (std::size_t index = 0; lists_its_files && index < ranks * (1 + moments); ++index)
      lists_its_files = files.contains(file_name(index / ranks, index % ranks));
    if (!lists_its_files) throw detail::Malformed({"it does not list one file for each rank and field"});
    std::set<std::string_view> names;
    const auto add = [&](const std::string& name) {
      if (!names.insert(name).second) throw detail::Malformed({"it has two tensors named ", detail::quote(name)});
    };
    for (const StoredTensor& tensor : tensors) {
      add(tensor.name);
      std::for_each(tensor.aliases.begin(), tensor.aliases.end(), add);
    }
  }
};

}  // namespace shardopt
