// A libFuzzer target for everything that is read from a checkpoint or a published model.
#include <shardopt/checkpoint/consolidate.hpp>

#include "support/temporary_folder.hpp"

using namespace shardopt;

namespace {

void write_file(const Path& path, std::string_view bytes) {
  std::filesystem::remove(path);
  detail::create_file(path).write(0, std::as_bytes(std::span(bytes)));
}

/// The input stands in for the manifest of the fixture of its version, with a checksum that lets it through.
void read_as_manifest(std::string_view text) {
  static const testing::TemporaryFolder kFolder;
  const std::string version = text.find(R"("version":1)") != std::string_view::npos ? "version-1" : "version-2";
  const Path checkpoint = kFolder / version;
  std::filesystem::copy("tests/fixtures/" + version, checkpoint,
                        std::filesystem::copy_options::skip_existing | std::filesystem::copy_options::recursive);
  const std::string rest(text.substr(text.find('\n') + 1));
  write_file(checkpoint / Manifest::kFileName, R"({"checksum":")" + detail::checksum_of(rest) + "\",\n" + rest);
  verify_checkpoint(checkpoint);
}

void read_as_model(std::string_view bytes) {
  static const testing::TemporaryFolder kFolder;
  write_file(kFolder / "model.safetensors", bytes);
  detail::Archive::of_model(kFolder.path()).read(0, [](std::size_t, std::size_t, std::size_t, ConstElements values) {
    detail::count_not_finite(values);
  });
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try {
    bytes.starts_with("{\"") ? read_as_manifest(bytes) : read_as_model(bytes);
  } catch (const IoError&) {  // a refusal; anything else is a fault
  }
  return 0;
}
