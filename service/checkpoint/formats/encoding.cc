#include "service/checkpoint/formats/encoding.h"

#include "absl/strings/str_cat.h"

namespace expertd::service {

std::string EncodingText(const Encoding& encoding) {
  const FormatTraits& traits = encoding.traits();
  if (!traits.quantised()) return "unquantised";
  if (traits.groups.fixed()) return traits.keyword;
  return absl::StrCat(traits.keyword, " ",
                      encoding.group_columns != 0
                          ? absl::StrCat(encoding.group_rows, "x", encoding.group_columns)
                      : encoding.group_rows == 1 ? "per row"
                                                 : "per tensor",
                      encoding.zero_points ? " with zero points" : "",
                      encoding.act_order ? " in activation order" : "");
}

ExpertdExpertsSpec WithEncoding(ExpertdExpertsSpec spec, const Encoding& encoding) {
  spec.format = encoding.format;
  spec.group_rows = encoding.group_rows;
  spec.group_columns = encoding.group_columns;
  spec.zero_points = encoding.zero_points;
  spec.act_order = encoding.act_order;
  return spec;
}

}  // namespace expertd::service
