#pragma once

// Reading what a file claims, when it may be damaged or hostile.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>
#include <sys/stat.h>

#include <shardopt/core/file.hpp>
#include <shardopt/core/hash.hpp>
#include <shardopt/partition/model.hpp>

namespace shardopt {

using Json = nlohmann::json;
using Path = std::filesystem::path;

namespace detail {

/// What is wrong with a file's contents. `about` adds the file's name.
struct Malformed : Error {
  using Error::Error;
};

template <class Parse>
auto about(const Path& file, const Parse& parse) {
  try {
    return parse();
  } catch (const Malformed& error) {
    throw CheckpointError({file.string(), ": ", error.cause()});
  } catch (const Json::exception& error) {
    throw CheckpointError({file.string(), ": its JSON is not as expected: ", error.what()});
  }
}

inline constexpr std::size_t kMaxJsonDepth = 64;

/// Refuses deep nesting first, since copying or printing it would overflow the stack.
inline Json parse_json(std::string_view text) {
  bool is_in_string = false;
  for (std::size_t at = 0, depth = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') is_in_string = !is_in_string;
    if (is_in_string) {
      at += letter == '\\' ? 1 : 0;
    } else if (letter == '[' || letter == '{') {
      if (++depth > kMaxJsonDepth) throw Malformed({"its JSON is nested more than ", kMaxJsonDepth, " deep"});
    } else if ((letter == ']' || letter == '}') && depth > 0) {
      --depth;
    }
  }
  return Json::parse(text);
}

inline std::size_t whole_number(const Json& value, std::string_view what, std::size_t max = SIZE_MAX / 16) {
  if (value.is_number_unsigned() && value.get<std::size_t>() <= max) return value.get<std::size_t>();
  throw Malformed({what, " is not a whole number up to ", max});
}

inline const Json::array_t& items(const Json& value) { return value.get_ref<const Json::array_t&>(); }
inline const Json::object_t& members(const Json& value) { return value.get_ref<const Json::object_t&>(); }

inline std::size_t elements_in(const Shape& shape) {
  const std::optional<std::size_t> elements = count_elements(shape);
  if (!elements) throw Malformed({"the shape ", to_string(shape), " has more than ", Model::kMaxElements, " elements"});
  return *elements;
}

inline Shape parse_shape(const Json& value) {
  Shape shape;
  for (const Json& extent : items(value)) shape.push_back(whole_number(extent, "an extent"));
  elements_in(shape);
  return shape;
}

struct InputFile : File {
  std::size_t bytes = 0;
  /// Equal on all machines that mount the file, and different for a copy. Device numbers differ between machines.
  std::uint64_t identity = 0;

  // Without O_NONBLOCK, a pipe in a file's place would hang the call.
  explicit InputFile(const Path& name) : File(::open(name.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), name, "open") {
    struct stat status {};
    if (fstat(descriptor(), &status) != 0) throw_io_error("examine", path());
    if (!S_ISREG(status.st_mode)) throw CheckpointError({path(), " is not a regular file"});
    bytes = static_cast<std::size_t>(status.st_size);
    identity = extend_hash(status.st_ino, bytes);
    for (const timespec& time : {status.st_mtim, status.st_ctim}) {
      identity = extend_hash(extend_hash(identity, static_cast<std::uint64_t>(time.tv_sec)),
                             static_cast<std::uint64_t>(time.tv_nsec));
    }
  }

  [[nodiscard]] std::string text(std::size_t count) const {
    std::string result(count, '\0');
    read(0, std::as_writable_bytes(std::span(result)));
    return result;
  }
};

inline std::string read_text(const Path& path, std::size_t max_bytes) {
  const InputFile file(path);
  if (file.bytes > max_bytes)
    throw CheckpointError({file.path(), " is larger than the limit of ", max_bytes, " bytes"});
  return file.text(file.bytes);
}

}  // namespace detail
}  // namespace shardopt
