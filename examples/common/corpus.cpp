#include "corpus.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <limits>
#include <stdexcept>

namespace gpt {
namespace {

std::string read_file(const std::string& path) {
  std::error_code error;
  const std::uintmax_t bytes = std::filesystem::file_size(path, error);
  if (error) throw std::runtime_error("cannot read " + path + ": " + error.message());
  if (bytes > Corpus::kMaxBytes) throw std::runtime_error(path + " is larger than the limit of 4 GiB");
  std::string text(bytes, '\0');
  if (!std::ifstream(path, std::ios::binary).read(text.data(), static_cast<std::streamsize>(bytes))) {
    throw std::runtime_error("cannot read " + path);
  }
  return text;
}

std::uint64_t read_integer(const std::string& bytes, std::size_t index, std::size_t width) {
  std::uint64_t value = 0;
  std::memcpy(&value, &bytes[index * width], width);
  return value;
}

/// The bytes of one id. The file has no header, but wider ids that are read in halves have zeros at most odd indices.
std::size_t detect_id_width(const std::string& bytes) {
  std::size_t width = sizeof(Token);
  for (; width < sizeof(std::uint64_t); width *= 2) {
    std::size_t even_nonzero_count = 0, odd_nonzero_count = 0;
    for (std::size_t index = 0; index < bytes.size() / width; ++index) {
      if (read_integer(bytes, index, width) != 0) ++(index % 2 == 0 ? even_nonzero_count : odd_nonzero_count);
    }
    if (2 * odd_nonzero_count >= even_nonzero_count) break;
  }
  return width;
}

}  // namespace

Corpus::Corpus(const std::string& path, std::size_t length) : length_(length) {
  const std::string text = read_file(path);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    throw std::runtime_error(path + " is UTF-16; save it as UTF-8");
  for (std::size_t index = text.starts_with("\xEF\xBB\xBF") ? 3 : 0; index < text.size(); ++index) {
    if (text[index] != '\r' || text[index + 1] != '\n') tokens_.push_back(static_cast<std::uint8_t>(text[index]));
  }
  check_size(path, "bytes");
}

Corpus::Corpus(const std::string& path, std::size_t length, std::size_t vocabulary) : length_(length) {
  const std::string bytes = read_file(path);
  if (bytes.starts_with("\x93NUMPY")) throw std::runtime_error(path + " is a .npy file; write the ids with tofile");
  const std::size_t width = detect_id_width(bytes);
  const std::size_t limit = std::min(vocabulary, std::size_t{std::numeric_limits<Token>::max()} + 1);
  const std::string description = path + " has " + std::to_string(8 * width) + "-bit token ids";
  if (bytes.size() % width != 0) throw std::runtime_error(description + ", but ends in the middle of one");
  tokens_.resize(bytes.size() / width);
  for (std::size_t index = 0; index < tokens_.size(); ++index) {
    const std::uint64_t id = read_integer(bytes, index, width);
    if (id >= limit) {
      throw std::runtime_error(description + ", which must be below " + std::to_string(limit) + ", but index " +
                               std::to_string(index) + " has " + std::to_string(id));
    }
    tokens_[index] = static_cast<Token>(id);
  }
  check_size(path, "tokens");
}

void Corpus::check_size(const std::string& path, const std::string& unit) const {
  if (tokens_.size() > length_) return;
  throw std::runtime_error(path + " has " + std::to_string(tokens_.size()) + " " + unit +
                           ", but training needs at least " + std::to_string(length_ + 1));
}

double Corpus::entropy() const {
  std::vector<std::size_t> counts(std::size_t{1} << 16);
  for (const Token token : tokens_) ++counts[token];
  double entropy = 0;
  for (const std::size_t count : counts) {
    const double share = static_cast<double>(count) / static_cast<double>(tokens_.size());
    if (count > 0) entropy -= share * std::log(share);
  }
  return entropy;
}

// Plain arithmetic, so that a script in any language can pick the same sequences.
Batch Corpus::batch(std::size_t sequences, Turn turn) const {
  std::uint64_t serial = 0;
  for (const int part : {turn.step, turn.micro_batch, turn.rank})
    serial = (serial + static_cast<std::uint64_t>(part)) * 1000;
  Batch batch{.length = length_};
  for (std::size_t sequence = 0; sequence < sequences; ++sequence) {
    const Token* start = &tokens_[(serial + sequence) * 2654435761 % (tokens_.size() - length_)];
    batch.inputs.insert(batch.inputs.end(), start, start + length_);
    batch.targets.insert(batch.targets.end(), start + 1, start + length_ + 1);
  }
  return batch;
}

}  // namespace gpt
