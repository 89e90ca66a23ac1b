#include "server/page/page.h"

namespace stretto::server {
namespace {

struct PageFile {
  std::string_view path;
  const char* content_type;
  const char* text;
};

constexpr PageFile kFiles[] = {
#include "embedded/page_files.inc"
};

// Nothing inline, nothing from elsewhere, no framing, and no string may become markup.
constexpr const char* kPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

}  // namespace

std::optional<HttpResponse> page_file(std::string_view path) {
  if (path == "/") path = "/index.html";
  for (const PageFile& file : kFiles) {
    if (file.path != path) continue;
    // A browser would otherwise look up the host of each link that a model writes.
    return HttpResponse{.content_type = file.content_type,
                        .body = file.text,
                        .headers = {{"Content-Security-Policy", kPolicy},
                                    {"Referrer-Policy", "no-referrer"},
                                    {"X-DNS-Prefetch-Control", "off"}}};
  }
  return std::nullopt;
}

}  // namespace stretto::server
