#include "expertd/tensor.h"

#include <iterator>

namespace expertd {
inline namespace api {
namespace {

struct DTypeRow {
  std::string_view name;
  int bytes;
};

const DTypeRow& RowOf(DType dtype) {
  static constexpr DTypeRow kRows[] = {
      {"absent", 0}, {"f32", 4}, {"f16", 2},  {"bf16", 2},      {"i32", 4},        {"u32", 4},
      {"i64", 8},    {"u8", 1},  {"bool", 1}, {"f8_e4m3fn", 1}, {"f8_e4m3fnuz", 1}};
  const auto index = static_cast<size_t>(dtype);
  return kRows[index < std::size(kRows) ? index : 0];
}

}  // namespace

int DTypeBytes(DType dtype) { return RowOf(dtype).bytes; }

std::string_view DTypeName(DType dtype) { return RowOf(dtype).name; }

}  // namespace api
}  // namespace expertd
