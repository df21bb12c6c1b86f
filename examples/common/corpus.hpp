#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace gpt {

using Token = std::uint16_t;

/// Sequences of tokens, end to end, and the token that follows each.
struct Batch {
  std::size_t length = 0;  ///< of one sequence
  std::vector<Token> inputs{};
  std::vector<Token> targets{};
};

/// Which batch of a run is meant.
struct Turn {
  int step = 0, micro_batch = 0, rank = 0;
};

/// Tokens to train on. The constructors throw if the file has no room for a sequence of `length` and its target.
class Corpus {
 public:
  static constexpr std::uintmax_t kMaxBytes = std::uintmax_t{1} << 32;

  /// The bytes of a text. A byte-order mark is dropped and CRLF becomes LF, so it does not matter how it was saved.
  Corpus(const std::string& path, std::size_t length);
  /// Token ids below `vocabulary`, as little-endian integers of 16, 32 or 64 bits. The width is detected.
  Corpus(const std::string& path, std::size_t length, std::size_t vocabulary);

  [[nodiscard]] const std::vector<Token>& tokens() const { return tokens_; }

  /// The loss, in nats a token, of a model that knows only how often each occurs.
  [[nodiscard]] double entropy() const;

  [[nodiscard]] Batch batch(std::size_t sequences, Turn turn) const;

 private:
  void check_size(const std::string& path, const std::string& unit) const;

  std::vector<Token> tokens_;
  std::size_t length_;
};

}  // namespace gpt
