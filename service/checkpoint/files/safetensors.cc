#include "service/checkpoint/files/safetensors.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/ops/tensor.h"
#include "service/base/status.h"
#include "service/checkpoint/files/json.h"

namespace expertd::service {
namespace {

namespace fs = std::filesystem;

template <typename... Parts>
absl::Status Malformed(const fs::path& path, const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(path.string(), parts...));
}

std::optional<std::vector<int64_t>> Sizes(const Json& list) {
  if (!list.is_array()) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const Json& size : list) {
    if (!size.is_number_unsigned() || size.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
      return std::nullopt;
    }
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

// Every dtype but BOOL has its width in bits after its letters: BF16, U8, F8_E4M3, F4.
bool SizeAgrees(const StoredTensor& tensor) {
  const size_t digits = tensor.dtype.find_first_of("123456789");
  uint64_t bits =
      digits == std::string::npos ? 8 : std::strtoull(&tensor.dtype[digits], nullptr, 10);
  for (const int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bits, size, &bits)) return false;
  }
  return bits == tensor.bytes.size() * 8;
}

absl::StatusOr<StoredTensor> ParseEntry(const fs::path& path, const std::string& name,
                                        const Json& entry, std::string_view data) {
  const Json& dtype = Member(entry, "dtype");
  const auto shape = Sizes(Member(entry, "shape"));
  const auto offsets = Sizes(Member(entry, "data_offsets"));
  if (!dtype.is_string() || !shape || !offsets || offsets->size() != 2 ||
      offsets->front() > offsets->back()) {
    return Malformed(path, ": tensor ", JsonText(name),
                     " lacks a valid dtype, shape or data_offsets");
  }
  const auto [begin, end] = std::pair(offsets->front(), offsets->back());
  if (end > std::ssize(data)) {
    return Malformed(path, " is truncated: tensor ", JsonText(name), " ends at byte ", end,
                     " of the data, which has ", data.size());
  }
  StoredTensor tensor = {dtype.get<std::string>(), *shape, data.substr(begin, end - begin)};
  if (!SizeAgrees(tensor)) {
    return Malformed(path, ": tensor ", JsonText(name), " has ", end - begin,
                     " bytes, which is not the size of ", JsonText(dtype), " ",
                     ops::ShapeText(*shape));
  }
  return tensor;
}

// The format has the tensors fill the data exactly.
absl::Status CheckCoverage(const fs::path& path, const StoredTensors& tensors,
                           std::string_view data) {
  std::vector<std::tuple<size_t, size_t, const std::string*>> ranges;
  for (const auto& [name, tensor] : tensors) {
    ranges.emplace_back(tensor.bytes.data() - data.data(), tensor.bytes.size(), &name);
  }
  std::sort(ranges.begin(), ranges.end());
  size_t end = 0;
  for (const auto& [begin, size, name] : ranges) {
    if (begin != end) {
      return Malformed(path, ": tensor ", JsonText(*name), " begins at byte ", begin,
                       " of the data, but the one before it ends at ", end);
    }
    end += size;
  }
  if (end == data.size()) return absl::OkStatus();
  return Malformed(path, " has ", data.size() - end, " bytes after its last tensor");
}

}  // namespace

// A file is a 64-bit length, a JSON header of that length, and the data.
absl::StatusOr<StoredTensors> OpenSafetensors(const fs::path& path, MappedFiles& files) {
  EXPERTD_ASSIGN_OR_RETURN(const std::string_view file, files.Add(path));
  std::string_view rest = file;
  uint64_t length = 0;
  if (rest.size() < sizeof length) return Malformed(path, " is truncated: it has no header");
  std::memcpy(&length, rest.data(), sizeof length);
  rest.remove_prefix(sizeof length);
  if (length > kMaxJsonBytes) return Malformed(path, " is not a safetensors file");
  if (length > rest.size()) {
    return Malformed(path, " is truncated: it has ", rest.size(), " of its header's ", length,
                     " bytes");
  }
  EXPERTD_ASSIGN_OR_RETURN(
      const Json header, ParseJsonObject(rest.substr(0, length), "the header of " + path.string()));
  rest.remove_prefix(length);

  StoredTensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    EXPERTD_ASSIGN_OR_RETURN(tensors[name], ParseEntry(path, name, entry, rest));
  }
  EXPERTD_RETURN_IF_ERROR(CheckCoverage(path, tensors, rest));
  files.Evict(file.substr(0, length));
  return tensors;
}

}  // namespace expertd::service
