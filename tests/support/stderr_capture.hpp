#pragma once

#include <cstdio>
#include <functional>
#include <memory>
#include <string>

#include <unistd.h>

namespace testing {

/// What `call` writes to stderr, from any thread.
inline std::string capture_stderr(const std::function<void()>& call) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::tmpfile(), std::fclose);
  struct Redirection {
    int original = dup(STDERR_FILENO);
    ~Redirection() {
      dup2(original, STDERR_FILENO);
      close(original);
    }
  };
  {
    const Redirection redirection;
    dup2(fileno(file.get()), STDERR_FILENO);
    call();
  }
  std::string text(1 << 16, '\0');
  std::rewind(file.get());
  text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  return text;
}

}  // namespace testing

#define CHECK_CONTAINS(text, expected) CHECK(doctest::String((text).c_str()) == doctest::Contains(expected))
