#pragma once

// The test program is linked so that the library's file calls come here first.

#include <cstddef>
#include <functional>
#include <string>

namespace testing {

struct FileCall {
  std::string name;  ///< "pread", "pwrite" and so on
  std::string path;
  bool is_direct = false;
  std::size_t bytes = 0;  ///< a fault may lower it, for a short transfer
};

/// While this lives, `fault` sees each call, one at a time, and returns the error to fail it with, or 0.
class FaultyFiles {
 public:
  explicit FaultyFiles(std::function<int(FileCall&)> fault);
  FaultyFiles(const FaultyFiles&) = delete;
  FaultyFiles& operator=(const FaultyFiles&) = delete;
  ~FaultyFiles();
};

}  // namespace testing
