#pragma once

// A writer deletes what earlier writers left unfinished, so a directory must have one writer at a time. The kernel
// releases both kinds of lock when a process is killed. On a file system without locks, they have no effect.

#include <cstdint>
#include <optional>
#include <utility>

#include <sys/file.h>

#include <shardopt/checkpoint/file_system.hpp>

namespace shardopt::detail {

/// Excludes other writers from a directory, on any machine. It is a record lock on a file in that directory, because
/// NFS shares those between machines.
class LockFile {
 public:
  enum class Owner : std::uint8_t {
    Process,  ///< admits the other objects of this process; a forked child does not inherit the lock
    Object,
  };

  LockFile(const Path& path, Owner owner) : path_(std::filesystem::absolute(path)), owner_(owner) { acquire(); }
  LockFile(const LockFile&) = delete;
  LockFile& operator=(const LockFile&) = delete;
  ~LockFile() {
    if (file_ && try_lock() && is_linked()) unlink(path_.c_str());
  }

  [[nodiscard]] const Path& get_path() const { return path_; }

  /// Call it before each write: the file may have been removed, and closing any descriptor of it releases the lock.
  void acquire() {
    do {
      if (!file_ || !is_linked())
        file_.emplace(::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666), path_, "create");
      if (try_lock()) continue;
      throw CheckpointError({"another job writes to ", path_.parent_path().string(), " and holds the lock ",
                             path_.filename().string(), " in it; choose another directory"});
    } while (!is_linked());  // the previous owner has removed the file since it was opened
  }

 private:
  [[nodiscard]] bool try_lock() const {
    struct flock range {};
    range.l_type = F_WRLCK;
    const int command = owner_ == Owner::Process ? F_SETLK : F_OFD_SETLK;
    return fcntl(file_->descriptor(), command, &range) == 0 || (errno != EAGAIN && errno != EACCES);
  }

  [[nodiscard]] bool is_linked() const {
    struct stat by_descriptor {};
    struct stat by_path {};
    return fstat(file_->descriptor(), &by_descriptor) == 0 && stat(path_.c_str(), &by_path) == 0 &&
           by_descriptor.st_ino == by_path.st_ino;
  }

  Path path_;
  Owner owner_;
  std::optional<File> file_;
};

/// Excludes the other writers of this process, which a LockFile with Owner::Process admits.
class WriterLock {
 public:
  explicit WriterLock(const Path& directory) : directory_(open_directory(directory)) {
    if (flock(directory_.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      throw CheckpointError({"another write to ", directory.string(), " is in progress; choose another directory"});
  }
  WriterLock(const WriterLock&) = delete;
  WriterLock& operator=(const WriterLock&) = delete;
  ~WriterLock() { flock(directory_.descriptor(), LOCK_UN); }  // closing would leave it to any forked child

 private:
  File directory_;
};

}  // namespace shardopt::detail
