#include "faulty_files.hpp"

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <mutex>

#include <fcntl.h>
#include <unistd.h>

namespace {

std::mutex mutex;
std::function<int(testing::FileCall&)> current_fault;

int error_for(testing::FileCall& call) {
  const std::lock_guard lock(mutex);
  return current_fault ? current_fault(call) : 0;
}

int error_for(const char* name, const char* path) {
  testing::FileCall call{name, path};
  return error_for(call);
}

int error_for(const char* name, int descriptor, std::size_t& bytes) {
  testing::FileCall call{name, std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor)),
                         (fcntl(descriptor, F_GETFL) & O_DIRECT) != 0, bytes};
  const int error = error_for(call);
  bytes = call.bytes;
  return error;
}

int fail_with(int error) {
  errno = error;
  return -1;
}

}  // namespace

testing::FaultyFiles::FaultyFiles(std::function<int(FileCall&)> fault) {
  const std::lock_guard lock(mutex);
  current_fault = std::move(fault);
}

testing::FaultyFiles::~FaultyFiles() {
  const std::lock_guard lock(mutex);
  current_fault = nullptr;
}

extern "C" {

decltype(pread) __real_pread;
decltype(pwrite) __real_pwrite;
decltype(posix_fallocate) __real_posix_fallocate;

decltype(fsync) __real_fsync;
decltype(rename) __real_rename;
decltype(unlink) __real_unlink;

int __wrap_fsync(int descriptor) {
  std::size_t none = 0;
  const int error = error_for("fsync", descriptor, none);
  return error != 0 ? fail_with(error) : __real_fsync(descriptor);
}

int __wrap_rename(const char* from, const char* to) {
  const int error = error_for("rename", from);
  return error != 0 ? fail_with(error) : __real_rename(from, to);
}

int __wrap_unlink(const char* path) {
  const int error = error_for("unlink", path);
  return error != 0 ? fail_with(error) : __real_unlink(path);
}

ssize_t __wrap_pread(int descriptor, void* to, std::size_t bytes, off_t offset) {
  const int error = error_for("pread", descriptor, bytes);
  return error != 0 ? fail_with(error) : __real_pread(descriptor, to, bytes, offset);
}

ssize_t __wrap_pwrite(int descriptor, const void* from, std::size_t bytes, off_t offset) {
  const int error = error_for("pwrite", descriptor, bytes);
  return error != 0 ? fail_with(error) : __real_pwrite(descriptor, from, bytes, offset);
}

int __wrap_posix_fallocate(int descriptor, off_t offset, off_t length) {
  auto bytes = static_cast<std::size_t>(length);
  const int error = error_for("posix_fallocate", descriptor, bytes);
  return error != 0 ? error : __real_posix_fallocate(descriptor, offset, length);
}
}
