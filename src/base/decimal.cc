#include "base/decimal.h"

#include <cerrno>
#include <clocale>
#include <cmath>
#include <cstdlib>
#include <string>

#ifdef __APPLE__
#include <xlocale.h>
#endif

namespace stretto {

std::optional<double> parse_double(std::string_view text) {
  // strtod would take a plus sign, white space and hexadecimal too.
  if (text.empty() || text.front() == '+' || text.find_first_of("xX \t\n\v\f\r") != text.npos) return std::nullopt;
  static const auto c_locale = newlocale(LC_ALL_MASK, "C", nullptr);
  const std::string terminated(text);
  char* end = nullptr;
  errno = 0;
  const double value = strtod_l(terminated.c_str(), &end, c_locale);
  const bool out_of_range = errno == ERANGE && (value == 0 || std::isinf(value));
  return end == terminated.c_str() + terminated.size() && !out_of_range ? std::optional(value) : std::nullopt;
}

}  // namespace stretto
