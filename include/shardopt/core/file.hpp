#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <unistd.h>

#include <shardopt/core/errors.hpp>

namespace shardopt::detail {

[[noreturn]] inline void throw_io_error(std::string_view action, std::string_view path, int code = errno) {
  throw IoError({"cannot ", action, " ", path, ": ", std::generic_category().message(code)});
}

/// An open file whose transfers are whole, or throw an IoError that names it. Threads may transfer at once.
class File {
 public:
  /// Takes the result of the call that opened it.
  File(int descriptor, std::string path, std::string_view action) : descriptor_(descriptor), path_(std::move(path)) {
    if (descriptor < 0) throw_io_error(action, path_);
  }
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}
  File& operator=(File&&) = delete;
  ~File() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] const std::string& path() const { return path_; }

  /// Bypasses the page cache where the filesystem can, and says whether that changed anything.
  bool set_direct(bool direct) const {  // NOLINT(modernize-use-nodiscard)
    const int flags = fcntl(descriptor_, F_GETFL);
    const int wanted = direct ? flags | O_DIRECT : flags & ~O_DIRECT;
    return wanted != flags && fcntl(descriptor_, F_SETFL, wanted) == 0;
  }

  void read(std::size_t offset, std::span<std::byte> to) const { transfer("read", offset, to, pread); }
  void write(std::size_t offset, std::span<const std::byte> from) const { transfer("write", offset, from, pwrite); }

  void resize(std::size_t bytes) const {
    if (ftruncate(descriptor_, static_cast<off_t>(bytes)) != 0) throw_io_error("resize", path_);
  }

  /// Makes all writes durable, and reports the errors that they have left until now.
  void sync() const {
    if (fsync(descriptor_) != 0) throw_io_error("sync", path_);
  }

 private:
  template <class Bytes, class Call>
  void transfer(std::string_view action, std::size_t offset, Bytes bytes, Call call) const {
    for (bool may_be_direct = true; !bytes.empty();) {
      const ssize_t moved = call(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (moved > 0) {
        bytes = bytes.subspan(static_cast<std::size_t>(moved));
        offset += static_cast<std::size_t>(moved);
      } else if (moved == 0) {
        throw IoError({"cannot ", action, " ", path_, ": it ends at byte ", offset});
      } else if (errno == EINVAL && std::exchange(may_be_direct, false)) {
        set_direct(false);  // it wants a coarser alignment, or a short transfer has broken this one
      } else if (errno != EINTR) {
        throw_io_error(action, path_);
      }
    }
  }

  int descriptor_;
  std::string path_;
};

/// A file of zeros for direct I/O, with its space reserved. It loses its name at once, so nothing else can open it and
/// it vanishes even after a kill.
inline File create_unnamed_file(const std::string& directory, std::size_t bytes) {
  std::string path = (directory.empty() ? "." : directory) + "/shardopt-swap-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  File file(descriptor, std::move(path), "create");
  if (unlink(file.path().c_str()) != 0) throw_io_error("unlink", file.path());
  int code = bytes > 0 ? EINTR : 0;
  while (code == EINTR) code = posix_fallocate(descriptor, 0, static_cast<off_t>(bytes));
  if (code != 0) throw_io_error(join({"reserve ", bytes, " bytes in"}), file.path(), code);
  file.set_direct(true);
  return file;
}

}  // namespace shardopt::detail
