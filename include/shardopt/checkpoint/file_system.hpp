#pragma once

// Operations on paths. Each throws an IoError that names the path.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <thread>
#include <vector>

#include <fnmatch.h>

#include <shardopt/checkpoint/untrusted.hpp>

namespace shardopt::detail {

inline constexpr const char* kPartialSuffix = ".partial";

/// An error other than absence is thrown: taking it for absence could start a run afresh.
inline bool is_present(const Path& path) {
  if (access(path.c_str(), F_OK) == 0) return true;
  if (errno != ENOENT && errno != ENOTDIR) throw_io_error("examine", path.string());
  return false;
}

inline File create_file(const Path& path) {
  return {::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), path, "create"};
}

inline File open_directory(const Path& path) {
  return {::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), path, "open"};
}

/// Some file systems, such as CIFS, cannot sync a directory and do not need to.
inline void sync_folder(const Path& path) {
  const File directory = open_directory(path);
  if (fsync(directory.descriptor()) != 0 && errno != EINVAL && errno != ENOTSUP) throw_io_error("sync", path.native());
}

inline void rename_file(const Path& from, const Path& to) {
  if (std::rename(from.c_str(), to.c_str()) == 0) return;
  if (errno != ENOSYS && errno != ENOTSUP) throw_io_error("rename", from.native());
  throw IoError({"cannot rename ", from.native(),
                 ": the file system has no rename, as is usual for S3 mounts; save to another one, then upload"});
}

inline void create_folders(const Path& path) {
  Path parent = path.is_absolute() ? "/" : ".";
  for (const Path& name : path.relative_path()) {
    if (!is_present(parent / name)) {
      if (mkdir((parent / name).c_str(), 0777) != 0 && errno != EEXIST)
        throw_io_error("create", (parent / name).string());
      sync_folder(parent);
    }
    parent /= name;
  }
}

inline std::vector<Path> entries_matching(const Path& folder, const std::vector<const char*>& patterns) {
  std::vector<Path> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    const auto matches = [&](const char* pattern) {
      return fnmatch(pattern, entry->path().filename().c_str(), FNM_EXTMATCH) == 0;
    };
    if (std::any_of(patterns.begin(), patterns.end(), matches)) found.push_back(entry->path());
  }
  if (error) throw_io_error("list", folder.string(), error.value());
  return found;
}

inline void remove_file(const Path& path) {
  if (unlink(path.c_str()) != 0 && errno != ENOENT) throw_io_error("remove", path.string());
}

/// Fails where a save would fail only after it has written its data.
inline void check_rename_support(const Path& directory) {
  const Path source = directory / ".shardopt.probe", target = directory / ".shardopt.probe.renamed";
  try {
    remove_file(source);
    create_file(source);
    rename_file(source, target);
    remove_file(target);
  } catch (const IoError&) {
    for (const Path& path : {source, target}) unlink(path.c_str());
    throw;
  }
}

/// Polls for a file that another machine creates. Returns false if `should_stop(elapsed)` becomes true first.
template <class Predicate>
bool wait_until_present(const Path& path, const Predicate& should_stop) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  while (!is_present(path)) {
    const std::chrono::nanoseconds elapsed = std::chrono::steady_clock::now() - start;
    if (should_stop(elapsed)) return false;
    std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(elapsed / 64, 2ms, 100ms));
    // An NFS client caches a failed lookup until it revalidates the parent directory, which opening it forces.
    Path ancestor;
    for (const Path& name : path.parent_path()) {
      const int descriptor = ::open((ancestor /= name).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
      if (descriptor >= 0) ::close(descriptor);
    }
  }
  return true;
}

}  // namespace shardopt::detail
