#pragma once

// A run's folder holds checkpoints, numbered in the order in which they were saved. A checkpoint's folder has either
// a manifest, or the marker that says that it is ours and incomplete. One rename turns either into the other.

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include <shardopt/checkpoint/error_log.hpp>
#include <shardopt/checkpoint/file_system.hpp>
#include <shardopt/checkpoint/manifest.hpp>

namespace shardopt {
namespace detail {

inline constexpr std::string_view kCheckpointPrefix = "checkpoint-";
inline constexpr const char* kIncompleteMarker = "incomplete.shardopt";
inline constexpr const char* kFailedSuffix = ".failed";

/// Complete or not, by number.
inline std::map<std::uint32_t, Path> numbered_folders(const Path& run) {
  std::map<std::uint32_t, Path> folders;
  for (const Path& path : entries_matching(run, {"checkpoint-+([0-9])-step-+([0-9])"})) {
    const std::string name = path.filename();
    std::uint32_t number = 0;
    if (std::from_chars(&name[kCheckpointPrefix.size()], &name.back(), number).ec == std::errc{})
      folders[number] = path;
  }
  return folders;
}

/// Removes what we wrote there and nothing else, so a folder with other files in it stays. A failure costs only space.
inline void remove_if_incomplete(const Path& folder) noexcept {
  run_and_log_failure({"the incomplete checkpoint ", folder.native(), " was not removed"}, [&] {
    if (std::filesystem::is_symlink(folder) || !is_present(folder / kIncompleteMarker) ||
        is_present(folder / Manifest::kFileName))
      return;
    const auto own_files = [&] {
      return entries_matching(folder, {"@(weights|moment+([0-9]))-+([0-9]).safetensors?(.partial|.failed)",
                                       "metadata-+([0-9]).json?(.partial)"});
    };
    for (const Path& file : own_files()) remove_file(file);
    remove_file(folder / kIncompleteMarker);
    // A rank that is still writing has added to it, which leaves the rest to the next save.
    if (rmdir(folder.c_str()) != 0 && !own_files().empty()) create_file(folder / kIncompleteMarker);
  });
}

/// The caller must hold the locks on `run`.
inline Path begin_checkpoint(const Path& run, std::uint64_t steps) {
  const std::map<std::uint32_t, Path> earlier = numbered_folders(run);
  for (const auto& [number, folder] : earlier) remove_if_incomplete(folder);
  const std::size_t number = earlier.empty() ? 1 : std::size_t{earlier.rbegin()->first} + 1;
  Path folder = run / join({kCheckpointPrefix, zero_padded(number, 6), "-step-", steps});
  if (mkdir(folder.c_str(), 0777) != 0) throw_io_error("create", folder.string());
  create_file(folder / kIncompleteMarker);
  return folder;
}

/// The other files must be durable already.
inline void publish_checkpoint(const Path& folder, const Manifest& manifest) {
  const Path marker = folder / kIncompleteMarker;
  const std::string text = manifest.encode();
  const File file(::open(marker.c_str(), O_WRONLY | O_CLOEXEC), marker, "open");
  file.write(0, std::as_bytes(std::span(text)));
  file.sync();
  sync_folder(folder);
  rename_file(marker, folder / Manifest::kFileName);
  sync_folder(folder);
  sync_folder(folder / "..");
}

}  // namespace detail

/// A run's complete checkpoints, the last saved last. None if there is no such folder.
inline std::vector<Path> list_checkpoints(const Path& run) {
  std::vector<Path> complete;
  if (!detail::is_present(run)) return complete;
  for (const auto& [number, folder] : detail::numbered_folders(run)) {
    if (detail::is_present(folder / Manifest::kFileName)) complete.push_back(folder);
  }
  return complete;
}

/// `path` if it is a checkpoint, or else the last one saved in it.
inline Path find_checkpoint(const Path& path) {
  if (detail::is_present(path / Manifest::kFileName)) return path;
  if (path.filename() == Manifest::kFileName && detail::is_present(path))
    return path.has_parent_path() ? path.parent_path() : ".";
  const std::vector<Path> complete = list_checkpoints(path);
  if (!complete.empty()) return complete.back();
  throw CheckpointError(
      {"there is no ", (path / Manifest::kFileName).string(), ", and no complete checkpoint in that folder"});
}

}  // namespace shardopt
