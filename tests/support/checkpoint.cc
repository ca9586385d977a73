#include "tests/support/checkpoint.h"

#include <array>
#include <bit>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tests/support/files.h"

namespace expertd::test {
namespace {

namespace fs = std::filesystem;

int64_t Bytes(const RandomTensor& tensor) {
  return Elements(tensor) * (tensor.dtype.ends_with("32")    ? 4
                             : tensor.dtype.ends_with("F16") ? 2
                                                             : 1);
}

void WriteValues(std::ostream& file, const RandomTensor& tensor) {
  const auto write = [&](const auto& values) {
    file.write(reinterpret_cast<const char*>(values.data()), Bytes(tensor));
  };
  if (!tensor.pattern.empty()) {
    std::string bytes;
    while (std::ssize(bytes) < Bytes(tensor)) bytes += tensor.pattern;
    return write(bytes);
  }
  if (tensor.dtype.ends_with("32")) return write(Values(tensor));
  write(HalfValues(tensor));
}

std::string JsonObject(const std::map<std::string, std::string>& members) {
  const auto format = [](std::string* out, const auto& member) {
    absl::StrAppend(out, "\"", member.first, "\": ", member.second);
  };
  return absl::StrCat("{", absl::StrJoin(members, ",\n", format), "}");
}

void WriteShard(const fs::path& path, const std::map<std::string, RandomTensor>& tensors) {
  std::map<std::string, std::string> entries = {{"__metadata__", R"({"format": "pt"})"}};
  int64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    entries[name] =
        absl::StrFormat(R"({"dtype": "%s", "shape": [%s], "data_offsets": [%d,%d]})", tensor.dtype,
                        absl::StrJoin(tensor.shape, ","), offset, offset + Bytes(tensor));
    offset += Bytes(tensor);
  }
  std::string header = JsonObject(entries);
  header.append(-header.size() % 8, ' ');

  std::ofstream file(path, std::ios::binary);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.write(std::bit_cast<std::array<char, 8>>(uint64_t{header.size()}).data(), 8) << header;
  for (const auto& [name, tensor] : tensors) WriteValues(file, tensor);
  file.close();
}

}  // namespace

void WriteCheckpoint(const fs::path& dir, const RandomCheckpoint& checkpoint) {
  fs::create_directories(dir);
  WriteFile(dir / "config.json", JsonObject(checkpoint.config));
  if (checkpoint.shards == 1) return WriteShard(dir / "model.safetensors", checkpoint.tensors);

  std::map<std::string, std::map<std::string, RandomTensor>> shards;
  std::map<std::string, std::string> index;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const std::string file = absl::StrFormat(
        "model-%05d-of-%05d.safetensors", index.size() % checkpoint.shards + 1, checkpoint.shards);
    shards[file][name] = tensor;
    index[name] = absl::StrCat("\"", file, "\"");
  }
  for (const auto& [file, tensors] : shards) WriteShard(dir / file, tensors);
  WriteFile(dir / "model.safetensors.index.json", JsonObject({{"weight_map", JsonObject(index)}}));
}

}  // namespace expertd::test
