// From the fields of a request to a Request. This is the only place that reads them.
#pragma once

#include <string_view>
#include <vector>

#include "base/json.h"
#include "engine/request/checkpoint_defaults.h"
#include "engine/request/request.h"

namespace stretto {

struct Option;

// Safe to share between threads. Requests point into it, so it must outlive them.
class RequestReader {
 public:
  // `defaults` is a JSON object of options for the requests that leave them unset, such as a server's flags. It must
  // make a valid request. A `lenient` reader warns of an option that the method has no use for, and does not refuse it.
  RequestReader(const Target& target, const DraftModel* draft_model, const CheckpointDefaults& checkpoint,
                std::string_view defaults, bool lenient);
  RequestReader(const RequestReader&) = delete;
  RequestReader& operator=(const RequestReader&) = delete;

  // Honours or refuses every field. `settings.max_tokens` is not yet cut to the context.
  Request read(Json fields) const;

 private:
  std::vector<std::string_view> inherit_defaults(Json& fields) const;

  // Returns the options that changed something, but that the method has no use for.
  std::vector<const Option*> apply(const JsonRef& fields, Request& request) const;

  ServedModel model_;
  Request base_;  // With the checkpoint's defaults.
  Json defaults_ = Json::object();
  bool lenient_;
};

}  // namespace stretto
