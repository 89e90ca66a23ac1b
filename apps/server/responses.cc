#include "server/responses.h"

#include "base/json.h"

namespace stretto::server {
namespace {

const char* error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

HttpError current_error() {
  try {
    throw;
  } catch (const HttpError& error) {
    return error;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kBusy) return {429, error.what(), "", "queue_full"};
    return {error.kind() == ErrorKind::kInvalidArgument ? 400 : 500, error.what()};
  } catch (const std::bad_alloc&) {
    return {500, "out of memory"};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

HttpResponse json_response(const Json& body) { return {.content_type = "application/json", .body = dump_json(body)}; }

HttpResponse error_response(const HttpError& error) {
  HttpResponse response = json_response({{"error",
                                          {{"message", error.what()},
                                           {"type", error_type(error.status)},
                                           {"param", text_or_null(error.param)},
                                           {"code", text_or_null(error.code)}}}});
  response.status = error.status;
  if (error.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status == 429 || error.status == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

}  // namespace stretto::server
