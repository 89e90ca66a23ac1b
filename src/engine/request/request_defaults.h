// Options for the requests that leave them unset, such as a server's flags.
#pragma once

#include <string_view>

#include "base/json.h"
#include "engine/request/request.h"

namespace stretto {

class RequestDefaults {
 public:
  // Throws unless `options` would make a valid request. `rules` must outlive this.
  RequestDefaults(std::string_view options, const RequestRules& rules);

  // A default is passed over where the request's input or method has no use for it.
  void fill(Json& fields) const;

 private:
  Json options_;
  const RequestRules& rules_;
};

}  // namespace stretto
