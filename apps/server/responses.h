// JSON responses, and errors in OpenAI's shape.
#pragma once

#include <stdexcept>
#include <string>

#include "base/json_fwd.h"
#include "server/http/http.h"

namespace stretto::server {

struct HttpError : std::runtime_error {
  HttpError(int status, const std::string& message, std::string param = "", std::string code = "")
      : std::runtime_error(message), status(status), param(std::move(param)), code(std::move(code)) {}

  int status;
  std::string param;  // The field at fault; may be empty, as may the code.
  std::string code;
};

// What the exception being handled means to a client.
HttpError current_error();

HttpResponse json_response(const Json& body);
HttpResponse error_response(const HttpError& error);

}  // namespace stretto::server
