// Repeating a client's text in an error.

#ifndef EXPERTD_SERVICE_BASE_QUOTED_H_
#define EXPERTD_SERVICE_BASE_QUOTED_H_

#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace expertd::service {

// Quoted, escaped and cut short.
inline std::string Quoted(absl::string_view text) {
  constexpr size_t kLongest = 128;
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kLongest)),
                      text.size() > kLongest ? "...\"" : "\"");
}

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_QUOTED_H_
