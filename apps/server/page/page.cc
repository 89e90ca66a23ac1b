#include "server/page/page.h"

#include <array>

namespace stretto::server {
namespace {

struct PageFile {
  std::string_view path;
  const char* content_type;
  const char* text;
};

constexpr std::array<PageFile, 4> kFiles = {{
    {
        "/",
        "text/html; charset=utf-8",
#include "embedded/index.html.inc"
    },
    {
        "/style.css",
        "text/css; charset=utf-8",
#include "embedded/style.css.inc"
    },
    {
        "/app.js",
        "text/javascript; charset=utf-8",
#include "embedded/app.js.inc"
    },
    {
        "/reply.js",
        "text/javascript; charset=utf-8",
#include "embedded/reply.js.inc"
    },
}};

// Nothing inline, nothing from elsewhere, no framing, and no string may become markup.
constexpr const char* kPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

}  // namespace

std::optional<HttpResponse> page_file(std::string_view path) {
  for (const PageFile& file : kFiles) {
    if (file.path != path) continue;
    return HttpResponse{.content_type = file.content_type,
                        .body = file.text,
                        .headers = {{"Content-Security-Policy", kPolicy}, {"Referrer-Policy", "no-referrer"}}};
  }
  return std::nullopt;
}

}  // namespace stretto::server
