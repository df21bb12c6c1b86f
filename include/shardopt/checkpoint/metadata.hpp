#pragma once

#include <cstddef>
#include <string>

#include <shardopt/checkpoint/untrusted.hpp>

namespace shardopt::detail {

inline constexpr std::size_t kMaxMetadataBytes = std::size_t{1} << 20;
/// Longer metadata gets a file of its own, so that a rank adds no more to the manifest than its file records do.
inline constexpr std::size_t kMaxInlineMetadataBytes = 256;

/// Throws for a value that `dump` would write as a different one. `parsed` is the result of parsing that text.
inline void check_round_trip(const Json& value, const Json& parsed, const std::string& pointer) {
  if (value.is_binary() || (value.is_number() && parsed.is_null())) {
    throw UsageError({"metadata", pointer, value.is_binary() ? " is binary" : " is an infinity or a NaN",
                      ", which JSON cannot represent; store it as a string"});
  }
  if (value.is_object()) {
    for (const auto& [key, member] : members(value)) {
      if (!member.is_string()) check_round_trip(member, parsed.at(key), join({pointer, "/", key}));
    }
  } else if (value.is_array()) {
    for (std::size_t index = 0; index < value.size(); ++index) {
      if (!value[index].is_number_integer()) check_round_trip(value[index], parsed[index], join({pointer, "/", index}));
    }
  }
}

/// One rank's metadata as JSON text, which a load turns into the same value.
inline std::string encode_metadata(const Json& metadata) {
  std::string text = metadata.dump();
  if (text.size() > kMaxMetadataBytes)
    throw UsageError({"the metadata has ", text.size(), " bytes; the limit is ", kMaxMetadataBytes});
  check_round_trip(metadata, parse_json("[[" + text + "]]")[0][0], "");  // as deep as it can lie in the manifest
  return text;
}

}  // namespace shardopt::detail
