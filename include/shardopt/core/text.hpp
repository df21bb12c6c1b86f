#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>

namespace shardopt::detail {

/// One part of a message. Numbers are written exactly, whatever the locale.
class Word {
 public:
  Word(std::string_view text) : text_(text) {}
  Word(const char* text) : text_(text) {}
  Word(const std::string& text) : text_(text) {}

  template <class Number>
  requires std::integral<Number> || std::floating_point<Number>
  [[gnu::noinline]] Word(Number number) {
    const char* end = std::to_chars(digits_.data(), digits_.data() + digits_.size(), number).ptr;
    digit_count_ = static_cast<std::size_t>(end - digits_.data());
  }

  [[nodiscard]] std::string_view view() const {
    return digit_count_ > 0 ? std::string_view(digits_.data(), digit_count_) : text_;
  }

 private:
  std::string_view text_;
  std::array<char, 32> digits_{};
  std::size_t digit_count_ = 0;
};

using Words = std::initializer_list<Word>;

[[gnu::noinline]] inline std::string join(Words words) {
  std::string text;
  for (const Word& word : words) text += word.view();
  return text;
}

inline std::string zero_padded(std::size_t number, std::size_t width) {
  const std::string digits = join({number});
  return std::string(width - std::min(width, digits.size()), '0') + digits;
}

inline std::string quote(std::string_view name) { return join({"\"", name, "\""}); }

}  // namespace shardopt::detail
