#include "gpt.hpp"

#include <cmath>
#include <filesystem>
#include <fstream>
#include <random>
#include <utility>

#include <doctest/doctest.h>
#include <unistd.h>

namespace {

using Tensors = std::vector<std::vector<float>>;

class Network {
 public:
  Tensors weights;

  explicit Network(bool is_head_tied)
      : gpt_({.context = 6, .width = 8, .heads = 2, .blocks = 2, .is_head_tied = is_head_tied}) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, 0.3F);
    for (std::size_t index = 0; index < gpt_.model().tensors().size(); ++index) {
      auto& values = weights.emplace_back(gpt_.model().elements({index}));
      gpt_.initial_values({index}, 0, values);
      for (float& value : values) value += normal(random);  // so that no gain is 1 and no bias 0
    }
  }

  [[nodiscard]] const std::string& name(std::size_t tensor) const { return gpt_.model().tensors()[tensor].name; }

  double loss() {
    gpt_.start({.length = 5, .inputs = {1, 2, 3, 1, 9, 9, 8, 2, 2, 0}, .targets = {2, 3, 1, 9, 4, 8, 2, 2, 0, 255}});
    for (std::size_t layer = 0; layer < gpt_.layers().size(); ++layer) gpt_.forward(layer, table_of(weights));
    return gpt_.loss();
  }

  Tensors gradients() {
    Tensors result;
    for (const auto& values : weights) result.emplace_back(values.size());
    loss();
    gpt_.seed_gradient(1);
    for (std::size_t layer = gpt_.layers().size(); layer-- > 0;)
      gpt_.backward(layer, table_of(weights), table_of(result));
    return result;
  }

 private:
  static std::vector<float*> table_of(Tensors& tensors) {
    std::vector<float*> table;
    for (auto& values : tensors) table.push_back(values.data());
    return table;
  }

  gpt::Gpt gpt_;
};

/// With a `vocabulary`, the file holds token ids.
std::string text_of(const std::string& saved, std::size_t vocabulary = 0) {
  const auto path = std::filesystem::temp_directory_path() / ("corpus-" + std::to_string(getpid()));
  std::ofstream(path, std::ios::binary) << saved;
  std::string text;
  try {
    const gpt::Corpus corpus = vocabulary == 0 ? gpt::Corpus(path, 4) : gpt::Corpus(path, 4, vocabulary);
    for (const gpt::Token byte : corpus.tokens()) text += static_cast<char>(byte);
  } catch (const std::runtime_error& error) {
    text = error.what();
  }
  std::filesystem::remove(path);
  return text;
}

}  // namespace

TEST_CASE("the hand-written backward pass matches finite differences, element by element") {
  constexpr float kNudge = 4e-3F;
  bool is_head_tied = true;
  SUBCASE("with a tied head") {}
  SUBCASE("with an untied head") { is_head_tied = false; }
  Network network(is_head_tied);
  const Tensors gradients = network.gradients();
  REQUIRE(gradients.size() == (is_head_tied ? 28 : 29));
  for (std::size_t tensor = 0; tensor < gradients.size(); ++tensor) {
    double error = 0, size = 0;
    for (std::size_t index = 0; float& weight : network.weights[tensor]) {
      const float original = std::exchange(weight, weight + kNudge);
      const double above = network.loss();
      weight = original - kNudge;
      const double slope = (above - network.loss()) / (2 * static_cast<double>(kNudge));
      weight = original;
      error = std::hypot(error, slope - static_cast<double>(gradients[tensor][index++]));
      size = std::hypot(size, slope);
    }
    INFO(network.name(tensor));
    CHECK(error < 2e-3 * size);
  }
}

TEST_CASE("a text is the same however it was saved, or refused with the reason") {
  CHECK(text_of("one\ntwo\n") == "one\ntwo\n");
  CHECK(text_of("\xEF\xBB\xBFone\r\ntwo\r\n") == "one\ntwo\n");
  CHECK(text_of("\xFF\xFEo n e ").ends_with("is UTF-16; save it as UTF-8"));
  CHECK(text_of("four").ends_with("has 4 bytes, but training needs at least 5"));
}

TEST_CASE("token ids are read at their own width, or refused with the reason") {
  const auto encode_ids = [](const std::vector<std::uint64_t>& ids, std::size_t width) {
    std::string bytes;
    for (const std::uint64_t& id : ids) bytes.append(reinterpret_cast<const char*>(&id), width);
    return bytes;
  };
  for (const std::size_t width : {2U, 4U, 8U}) {
    CHECK(text_of(encode_ids({'a', 0, 'b', 'c', 'd', 'e', 0, 0}, width), 50'257) == std::string("a\0bcde\0\0", 8));
    CHECK(text_of(encode_ids({1, 2, 3, 4, 5, 300}, width), 300).ends_with("must be below 300, but index 5 has 300"));
    CHECK(text_of(encode_ids({1, 2, 3, 4, 5, 6}, width) + "x", 300).ends_with("ends in the middle of one"));
  }
  CHECK(text_of(encode_ids({1, 2, 3, 4, 5, 70'000}, 4), 100'000).ends_with("below 65536, but index 5 has 70000"));
  CHECK(text_of("\x93NUMPY header", 50'257).ends_with("is a .npy file; write the ids with tofile"));
}
