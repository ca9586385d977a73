#include "client/cli/npy.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cfloat>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <optional>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/cpp/base/macros.h"

namespace expertd::cli {
namespace {

constexpr int64_t kMaxHeaderBytes = 1 << 20;
constexpr int64_t kMaxElements = int64_t{1} << 30;

struct Header {
  char kind = 0;  // 'f', 'i', 'u' or 'b'
  int element_bytes = 0;
  bool big_endian = false;
  bool fortran_order = false;
  Dims shape;
  int64_t elements = 1;
};

template <typename... Parts>
absl::Status Bad(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Grows with what arrives, so that a false size in a header allocates nothing.
absl::StatusOr<std::string> ReadUpTo(std::FILE* file, int64_t bytes) {
  std::string data;
  char buffer[1 << 16];
  while (const size_t got =
             std::fread(buffer, 1, std::min<size_t>(sizeof buffer, bytes - data.size()), file)) {
    data.append(buffer, got);
  }
  if (std::ferror(file)) return absl::ErrnoToStatus(errno, "cannot be read");
  return data;
}

absl::StatusOr<std::string> ReadExactly(std::FILE* file, int64_t bytes, const char* part) {
  absl::StatusOr<std::string> data = ReadUpTo(file, bytes);
  if (!data.ok() || std::ssize(*data) == bytes) return data;
  return Bad("is truncated: its ", part, " has ", data->size(), " of ", bytes, " bytes");
}

// A Python dictionary, such as {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }
absl::StatusOr<std::string> ReadHeaderText(std::FILE* file) {
  const absl::StatusOr<std::string> start = ReadUpTo(file, 8);
  if (!start.ok()) return start.status();
  if (start->empty()) return Bad("is empty");
  if (start->starts_with("PK")) return Bad("is a zip archive; save one array with numpy.save");
  if (start->size() < 8 || !start->starts_with("\x93NUMPY")) return Bad("is not a .npy file");
  const int major = static_cast<unsigned char>((*start)[6]);
  if (major < 1 || major > 3) return Bad("has format version ", major, "; 1 to 3 are known");
  const absl::StatusOr<std::string> field =
      ReadExactly(file, major == 1 ? 2 : 4, "header's length");
  if (!field.ok()) return field.status();
  uint32_t length = 0;
  std::memcpy(&length, field->data(), field->size());
  if (length > kMaxHeaderBytes) {
    return Bad("has a header of ", length, " bytes; the limit is ", kMaxHeaderBytes);
  }
  return ReadExactly(file, length, "header");
}

// What follows `'key':`, to the header's end.
absl::string_view ValueOf(absl::string_view text, const char* key) {
  const std::string label = absl::StrCat("'", key, "':");
  const size_t at = text.find(label);
  return at == absl::string_view::npos ? "" : text.substr(at + label.size());
}

absl::Status ParseDType(absl::string_view text, Header& header) {
  if (absl::StartsWith(text, "[")) return Bad("holds records, not plain numbers");
  if (!absl::ConsumePrefix(&text, "'")) return Bad("has no 'descr' in its header");
  const absl::string_view descr = text.substr(0, text.find('\''));
  absl::string_view type = descr;
  header.big_endian = absl::StartsWith(type, ">");
  if (type.find_first_of("<>|=") == 0) type.remove_prefix(1);
  constexpr absl::string_view kKnown[] = {"f2", "f4", "f8", "i1", "i2", "i4",
                                          "i8", "u1", "u2", "u4", "u8", "b1"};
  if (std::ranges::count(kKnown, type) == 0) {
    return Bad("has the unsupported dtype '", absl::CEscape(descr.substr(0, 32)), "'",
               type == "V2" ? ", which may be bfloat16; convert it to float32 before saving" : "");
  }
  header.kind = type[0];
  header.element_bytes = type[1] - '0';
  return absl::OkStatus();
}

absl::Status ParseShape(absl::string_view text, Header& header) {
  if (!absl::ConsumePrefix(&text, "(") || text.find(')') == absl::string_view::npos) {
    return Bad("has no 'shape' in its header");
  }
  text = text.substr(0, text.find(')'));
  for (const absl::string_view word : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    int64_t size = 0;
    // Python 2 wrote 3L.
    if (!absl::SimpleAtoi(absl::StripSuffix(word, "L"), &size) || size < 0) {
      return Bad("has the impossible size '", absl::CEscape(word.substr(0, 32)), "' in its shape");
    }
    header.shape.push_back(size);
    if (size <= kMaxElements) header.elements *= size;
    if (size > kMaxElements || header.elements > kMaxElements) {
      return Bad("has more than the limit of ", kMaxElements, " elements");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Header> ParseHeader(std::string text) {
  std::erase_if(text, absl::ascii_isspace);
  std::ranges::replace(text, '"', '\'');
  Header header;
  EXPERTD_CLIENT_TRY(ParseDType(ValueOf(text, "descr"), header));
  EXPERTD_CLIENT_TRY(ParseShape(ValueOf(text, "shape"), header));
  const absl::string_view order = ValueOf(text, "fortran_order");
  header.fortran_order = absl::StartsWith(order, "True");
  if (!header.fortran_order && !absl::StartsWith(order, "False")) {
    return Bad("has no 'fortran_order' in its header");
  }
  return header;
}

template <typename T>
T ReadAs(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

float LoadFloat(const char* bytes, int size) {
  if (size == 2) return ReadAs<_Float16>(bytes);
  if (size == 4) return ReadAs<float>(bytes);
  // A finite logit stays finite: an infinite one would zero its whole softmax row.
  const auto value = ReadAs<double>(bytes);
  return std::isfinite(value) ? std::clamp<double>(value, -FLT_MAX, FLT_MAX) : value;
}

int64_t LoadInteger(const char* bytes, const Header& header) {
  uint64_t bits = 0;
  std::memcpy(&bits, bytes, header.element_bytes);
  if (header.kind == 'u') return std::min<uint64_t>(bits, INT64_MAX);
  const int spare = 64 - 8 * header.element_bytes;
  return static_cast<int64_t>(bits << spare) >> spare;
}

// Where the element with row-major index `index` lies in a Fortran-ordered array.
int64_t FortranIndex(const Dims& shape, int64_t index) {
  int64_t position = 0;
  for (auto size = shape.rbegin(); size != shape.rend(); ++size) {
    position = position * *size + index % *size;
    index /= *size;
  }
  return position;
}

NpyArray Convert(const Header& header, std::string saved) {
  const char kind = header.kind;
  const int size = header.element_bytes;
  NpyArray array = {.dtype = DType::kBool, .shape = header.shape, .saved_dtype = "bool"};
  if (kind != 'b') {
    array.dtype = kind == 'f' ? DType::kF32 : DType::kI64;
    array.saved_dtype =
        absl::StrCat(kind == 'u' ? "u" : "", kind == 'f' ? "float" : "int", 8 * size);
  }
  array.data.resize(header.elements * DTypeBytes(array.dtype));
  for (int64_t i = 0; i < header.elements; ++i) {
    char* const from = &saved[(header.fortran_order ? FortranIndex(header.shape, i) : i) * size];
    if (header.big_endian) std::reverse(from, from + size);
    const auto store = [&](auto value) {
      std::memcpy(&array.data[i * sizeof value], &value, sizeof value);
    };
    if (kind == 'f') {
      store(LoadFloat(from, size));
    } else if (kind == 'b') {
      store(*from);
    } else {
      store(LoadInteger(from, header));
    }
  }
  return array;
}

absl::StatusOr<NpyArray> ReadArray(std::FILE* file) {
  absl::StatusOr<std::string> text = ReadHeaderText(file);
  if (!text.ok()) return text.status();
  const absl::StatusOr<Header> header = ParseHeader(*std::move(text));
  if (!header.ok()) return header.status();
  absl::StatusOr<std::string> saved =
      ReadExactly(file, header->elements * header->element_bytes, "data");
  if (!saved.ok()) return saved.status();
  if (std::fgetc(file) != EOF) {
    return Bad("goes on after its array of shape [", absl::StrJoin(header->shape, ","),
               "]; save one array to a file");
  }
  return Convert(*header, *std::move(saved));
}

// Differs after a write to the file. A pipe has none: it is written as it is read.
auto SizeAndTimes(std::FILE* file) {
  struct stat info = {};
  const bool regular = fstat(fileno(file), &info) == 0 && S_ISREG(info.st_mode);
  const std::tuple stamp(info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec,
                         info.st_ctim.tv_sec, info.st_ctim.tv_nsec);
  return regular ? std::optional(stamp) : std::nullopt;
}

absl::StatusOr<NpyArray> Read(const std::string& path) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rb"));
  if (!file) return absl::ErrnoToStatus(errno, "cannot be opened");
  const auto opened = SizeAndTimes(file.get());
  absl::StatusOr<NpyArray> array = ReadArray(file.get());
  if (SizeAndTimes(file.get()) == opened) return array;
  return absl::AbortedError("was changed while it was read");
}

}  // namespace

absl::StatusOr<NpyArray> ReadNpy(const std::string& path) {
  absl::StatusOr<NpyArray> array = Read(path);
  if (array.ok()) return array;
  return absl::Status(array.status().code(),
                      absl::StrCat(absl::Utf8SafeCEscape(path), " ", array.status().message()));
}

}  // namespace expertd::cli
