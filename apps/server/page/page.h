// The chat page, whose files in page/ are compiled into the program.
#pragma once

#include <optional>
#include <string_view>

#include "server/http/http.h"

namespace stretto::server {

std::optional<HttpResponse> page_file(std::string_view path);

}  // namespace stretto::server
