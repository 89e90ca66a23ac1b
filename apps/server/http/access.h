// Who may call: the API key, and the checks that keep other sites' pages in a user's browser away from the server.
#pragma once

#include <string>
#include <vector>

#include "server/http/http.h"

namespace stretto::server {

struct AccessRules {
  std::string api_key;               // Empty for none.
  std::vector<std::string> origins;  // Of other sites' pages, such as "https://chat.example.com"; "*" is any.
  std::vector<std::string> hosts;    // The server's names, beside its addresses and localhost; "*" is any.
};

class Access {
 public:
  // Rejects a rule that could never match.
  static AccessRules normalized(AccessRules rules);

  Access(AccessRules rules, bool on_loopback);

  // Throw HttpError.
  void check_site(const HttpRequest& request) const;
  void check_key(const HttpRequest& request) const;

  // Lets a page of an allowed origin read the response.
  void share(const HttpRequest& request, HttpResponse& response) const;

 private:
  bool is_own_name(const std::string& name) const;

  AccessRules rules_;
  bool on_loopback_;
};

}  // namespace stretto::server
