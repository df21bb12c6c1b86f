// Tensors that are not trained, in every dtype.
#include "support/checkpoint_rig.hpp"
#include "support/stderr_capture.hpp"

using namespace testing;

namespace {

struct RawTensor {
  std::string dtype;
  Shape shape;
  std::string bytes;
  bool operator==(const RawTensor&) const = default;
};
using RawTensors = std::map<std::string, RawTensor>;

template <class T>
std::string encode_values(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::vector<ModelBuffer> describe_buffers(RawTensors& tensors) {
  std::vector<ModelBuffer> buffers;
  for (auto& [name, tensor] : tensors) buffers.push_back({name, tensor.shape, tensor.dtype, tensor.bytes.data()});
  return buffers;
}

/// One tensor of each dtype, with arbitrary bits. Two span several blocks, and odd sizes misalign the rest.
RawTensors make_tensors_of_every_dtype(std::size_t seed) {
  RawTensors tensors{{"empty", {"I64", {0, 3}, ""}}};
  const auto add = [&](const std::string& name, const std::string& dtype, const Shape& shape, std::size_t byte_count) {
    std::string bytes(byte_count, '\0');
    for (std::size_t index = 0; index < byte_count; ++index)
      bytes[index] = static_cast<char>((seed + tensors.size() + 37 * index) % 251);
    tensors[name] = {dtype, shape, bytes};
  };
  const std::map<std::size_t, std::vector<std::string>> dtypes_by_bits{
      {4, {"F4"}},
      {6, {"F6_E2M3", "F6_E3M2"}},
      {8, {"BOOL", "I8", "U8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"}},
      {16, {"BF16", "F16", "I16", "U16"}},
      {32, {"F32", "I32", "U32"}},
      {64, {"F64", "I64", "U64", "C64"}}};
  for (const auto& [bit_count, dtypes] : dtypes_by_bits) {
    for (const std::string& dtype : dtypes) add(dtype, dtype, {3, 4}, 12 * bit_count / 8);
  }
  add("flag", "BOOL", {}, 1);
  add("large_floats", "F32", {300'001}, 1'200'004);
  add("large_integers", "I64", {140'001}, 1'120'008);
  return tensors;
}

/// It also checks that each tensor is aligned for its dtype.
RawTensors read_raw_tensors(const Path& path) {
  const auto [header, data] = split_safetensors(path);
  RawTensors tensors;
  for (const auto& [name, entry] : header.items()) {
    const std::size_t begin = entry["data_offsets"][0], end = entry["data_offsets"][1];
    const RawTensor& tensor = tensors[name] = {entry["dtype"], entry["shape"], data.substr(begin, end - begin)};
    CHECK(begin % std::max<std::size_t>(detail::find_dtype_bits(tensor.dtype).value() / 8, 1) == 0);
  }
  return tensors;
}

void save_buffers(const Path& run_directory, RawTensors tensors) {
  run({.ranks = 1}, model_of({4}), {}, [&](Optimizer& optimizer, int /*rank*/) {
    optimizer.real().set_model_buffers(describe_buffers(tensors));
    save_checkpoint(optimizer.real(), run_directory);
  });
}

}  // namespace

TEST_CASE("buffers of every dtype keep rank 0's bytes through a save, a reshard, an export and load_pretrained") {
  const TemporaryFolder directory;
  const Model model = model_of({301});
  const RawTensors expected = make_tensors_of_every_dtype(0);
  run({.format = Format::Bf16, .ranks = 2, .replicas = 2}, model, {.snapshot = true},
      [&](Optimizer& optimizer, int rank) {
        RawTensors tensors = make_tensors_of_every_dtype(static_cast<std::size_t>(rank));
        optimizer.real().set_model_buffers(describe_buffers(tensors));
        PendingSave pending = start_saving(optimizer.real(), directory.path());
        tensors.clear();  // the save has its copy
        pending.wait();
      });
  const auto check_load = [&](const std::function<void(AnyOptimizer&)>& load) {
    run({.stage = Stage::Three, .ranks = 3, .hardware = Hardware::Device}, model, {},
        [&](Optimizer& optimizer, int /*rank*/) {
          RawTensors tensors = make_tensors_of_every_dtype(9);
          optimizer.real().set_model_buffers(describe_buffers(tensors));
          load(optimizer.real());
          CHECK((tensors == expected));
          save_checkpoint(optimizer.real(), directory.path());
        });
  };
  check_load([&](AnyOptimizer& optimizer) { load_checkpoint(optimizer, directory.path()); });
  verify_checkpoint(directory.path());
  RawTensors exported =
      read_raw_tensors(consolidate(directory.path(), directory / "model", {.format = Format::Fp16}).at(0));
  CHECK(exported.extract("a").mapped().dtype == "F16");
  CHECK((exported == expected));
  check_load([&](AnyOptimizer& optimizer) { load_pretrained(optimizer, directory / "model"); });
}

TEST_CASE("a buffer loads into another dtype, or into a frozen tensor, only if its values fit") {
  const TemporaryFolder directory;
  save_buffers(directory.path(), {{"ids", {"I64", {2}, encode_values<std::int64_t>({1, 257})}},
                                  {"mean", {"F32", {2}, encode_values<float>({1.001F, 1e5F})}}});
  const LoadOptions options{.allow = {.unexpected = true}};
  run({}, model_of({4}), {}, [&](Optimizer& optimizer, int /*rank*/) {
    const auto load_as = [&](const std::string& name, const std::string& dtype) {
      RawTensors tensors{{name, {dtype, {2}, std::string(detail::count_bytes(dtype, 2).value(), '\0')}}};
      optimizer.real().set_model_buffers(describe_buffers(tensors));
      load_checkpoint(optimizer.real(), directory.path(), options);
      return tensors[name].bytes;
    };
    CHECK(load_as("ids", "I16") == encode_values<std::int16_t>({1, 257}));
    CHECK(load_as("mean", "BF16") == encode_values<BFloat16>({BFloat16(1.0F), BFloat16(1e5F)}));
    CHECK_FAILS(CheckpointError, R"("ids" has the dtype I64 there and U8 here, which cannot hold element 1)",
                load_as("ids", "U8"));
    CHECK_FAILS(CheckpointError, "BOOL here, which cannot hold element 1", load_as("ids", "BOOL"));
    CHECK_FAILS(CheckpointError, "I32 here, which cannot hold element 0", load_as("mean", "I32"));
    CHECK_FAILS(CheckpointError, "F16 here, which cannot hold element 1", load_as("mean", "F16"));
    CHECK_FAILS(CheckpointError, "there is no conversion", load_as("mean", "F8_E4M3"));
    CHECK_FAILS(CheckpointError, "BF16 here, which cannot hold element 1", load_as("ids", "BF16"));
    std::array<BFloat16, 2> rounded{};
    optimizer.real().set_model_buffers(
        {{.name = "ids", .shape = {2}, .dtype = "BF16", .data = rounded.data(), .rounds_integers = true}});
    const std::vector<Json>& metadata = load_checkpoint(optimizer.real(), directory.path(), options).metadata;
    CHECK(rounded[1] == 256);
    CHECK(metadata.at(0).is_null());  // the reference has outlived its report
  });
  Model model = model_of({4});
  const TensorId ids = model.add({.name = "ids", .shape = {2}, .frozen = true});
  run({.format = Format::Fp16}, model, {}, [&](Optimizer& optimizer, int /*rank*/) {
    load_checkpoint(optimizer.real(), directory.path(), options);
    CHECK(optimizer.working_weights(ids) == Values{1, 257});
  });
  run({.format = Format::Bf16}, model, {}, [&](Optimizer& optimizer, int /*rank*/) {
    CHECK_FAILS(CheckpointError, "BF16 here, which cannot hold element 1",
                load_checkpoint(optimizer.real(), directory.path(), options));
  });
}

TEST_CASE("a load that drops normalization statistics names them, unless they are renamed away") {
  const TemporaryFolder directory;
  save_buffers(directory.path(),
               {{"norm.running_var", {"F32", {1}, encode_values<float>({2})}}, {"mask", {"U8", {2}, "ab"}}});
  const auto load_with = [&](const LoadOptions& options) {
    return capture_stderr([&] {
      run({}, model_of({4}), {},
          [&](Optimizer& optimizer, int /*rank*/) { load_checkpoint(optimizer.real(), directory.path(), options); });
    });
  };
  CHECK(load_with({.allow = {.unexpected = true}}).ends_with("ignore them with rename: norm.running_var\n"));
  CHECK(load_with({.rename = [](const std::string& name) { return name == "a" ? name : ""; }}).empty());
}

TEST_CASE("a checkpoint must have the model's buffers, but a published model may lack them") {
  const TemporaryFolder directory;
  save_buffers(directory.path(), {{"stored", {"U8", {2}, "ab"}}});
  consolidate(directory.path(), directory / "model");
  run({}, model_of({4}), {}, [&](Optimizer& optimizer, int /*rank*/) {
    CHECK_FAILS(CheckpointError, "1 unexpected: stored", load_checkpoint(optimizer.real(), directory.path()));
    RawTensors tensors{{"stored", {"U8", {2}, "--"}}, {"computed", {"U8", {1}, "c"}}};
    optimizer.real().set_model_buffers(describe_buffers(tensors));
    CHECK_FAILS(CheckpointError, "1 missing: computed", load_checkpoint(optimizer.real(), directory.path()));
    CHECK(tensors["stored"].bytes == "--");
    CHECK(load_pretrained(optimizer.real(), directory / "model").differences.missing ==
          std::vector<std::string>{"computed"});
    CHECK(tensors["stored"].bytes + tensors["computed"].bytes == "abc");
  });
}

TEST_CASE("a damaged buffer, differing tied copies and differing copies of a model change no buffer") {
  const TemporaryFolder directory;
  for (const std::string rank : {"0", "1"}) {
    save_buffers(directory / rank, {{"first", {"U8", {1}, rank}}, {"second", {"U8", {1}, "0"}}});
    consolidate(directory / rank, directory / (rank + "/model"));
  }
  const Path path = find_checkpoint(directory / "0") / "weights-00000.safetensors";
  write_file(path, read_file(path).replace(std::filesystem::file_size(path) - 1, 1, "x"));
  run({}, model_of({4}), {}, [&](Optimizer& optimizer, int rank) {
    char value = '-';
    optimizer.real().set_model_buffers(
        {{.name = "first", .shape = {1}, .dtype = "U8", .data = &value, .aliases = {"second"}}});
    CHECK_FAILS(CheckpointError, "is damaged", load_checkpoint(optimizer.real(), directory / "0"));
    CHECK_FAILS(CheckpointError, R"("second" differs from "first")",
                load_checkpoint(optimizer.real(), directory / "1"));
    CHECK_FAILS(MismatchError, "have different buffers on ranks 0 and 1",
                load_pretrained(optimizer.real(), directory / (std::to_string(rank) + "/model")));
    CHECK(value == '-');
  });
}

TEST_CASE("a buffer that cannot be saved is refused when it is declared, and ranks must declare the same") {
  const TemporaryFolder directory;
  run({}, model_of({4}), {}, [&](Optimizer& optimizer, int rank) {
    float value = 0;
    const auto declare = [&](const ModelBuffer& buffer) { optimizer.real().set_model_buffers({buffer}); };
    CHECK_FAILS(ConfigError, R"(already has a tensor named "a")", declare({.name = "a", .data = &value}));
    CHECK_FAILS(ConfigError, R"(has the dtype "float")", declare({.name = "b", .dtype = "float", .data = &value}));
    CHECK_FAILS(ConfigError, "do not fill whole bytes", declare({.name = "b", .dtype = "F4", .data = &value}));
    CHECK_FAILS(ConfigError, "needs either `data`", declare({.name = "b"}));
    if (rank == 1) declare({.name = "b", .data = &value});
    CHECK_FAILS(MismatchError, "different names, shapes or dtypes on ranks 0 and 1",
                save_checkpoint(optimizer.real(), directory.path()));
  });
}

TEST_CASE("consolidation keeps keep_fp32 tensors in F32") {
  const TemporaryFolder directory;
  Model model = model_of({3});
  model.add({.name = "norm", .shape = {1}, .keep_fp32 = true});
  run({.format = Format::Bf16}, model, {}, [&](Optimizer& optimizer, int /*rank*/) {
    optimizer.write("norm", Field::Master, {1.001F});
    save_checkpoint(optimizer.real(), directory.path());
  });
  RawTensors exported =
      read_raw_tensors(consolidate(directory.path(), directory / "model", {.format = Format::Bf16}).at(0));
  CHECK(exported["a"].dtype == "BF16");
  CHECK((exported["norm"] == RawTensor{"F32", {1}, encode_values<float>({1.001F})}));
}
