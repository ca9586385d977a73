#include "service/checkpoint/formats/stored_matrix.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "kernels/abi/base/support.h"

namespace expertd::service {

absl::StatusOr<std::vector<int64_t>> ColumnOrder(const StoredMatrix& matrix) {
  const int64_t size = matrix.encoding.group_columns;
  const int64_t columns = matrix.columns;
  if (!Present(matrix.column_groups) || size == 0) return std::vector<int64_t>();
  std::vector<int64_t> groups(columns);
  for (int64_t i = 0; i < columns; ++i) groups[i] = IntegerAt(matrix.column_groups, i);
  // Libraries make the tensor full of -1 or 0, and fill it in only if they reorder.
  if (groups[0] <= 0 && std::ranges::count(groups, groups[0]) == columns) {
    return std::vector<int64_t>();
  }

  std::vector<int64_t> order(columns), filled(CeilDiv(columns, size));
  for (int64_t column = 0; column < columns; ++column) {
    const int64_t group = groups[column];
    const bool known = group >= 0 && group < std::ssize(filled);
    if (!known || filled[group] == std::min(size, columns - group * size)) {
      return absl::InvalidArgumentError(
          absl::StrCat(matrix.name, "'s g_idx puts column ", column, " in group ", group, ", but ",
                       known ? "that is full" : absl::StrCat("there are ", filled.size())));
    }
    order[group * size + filled[group]++] = column;
  }
  if (std::ranges::is_sorted(order)) order.clear();
  return order;
}

int64_t IntegerAt(const ExpertdTensor& vector, int64_t i) {
  const auto load = [&](auto value) -> int64_t {
    std::memcpy(&value, static_cast<const char*>(vector.data) + i * sizeof value, sizeof value);
    return value;
  };
  return vector.dtype == EXPERTD_I32 ? load(int32_t{}) : load(int64_t{});
}

}  // namespace expertd::service
