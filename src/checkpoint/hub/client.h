#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "checkpoint/hub/http.h"
#include "checkpoint/hub/listing.h"
#include "checkpoint/hub/partial_blob.h"
#include "checkpoint/hub/settings.h"
#include "stretto/error.h"

namespace stretto {

// The Hub has never answered.
struct HubUnreachable : Error {
  using Error::Error;
};

// The Hub's HTTP interface, for one model repository.
class HubClient {
 public:
  // Brief asks once and waits little, for a caller who has a cached copy to fall back on.
  enum class Patience : uint8_t { kBrief, kFull };

  // `on_wait` is called often between two tries for a revision or a listing.
  HubClient(const HubSettings& settings, std::string repository, std::function<void()> on_wait);

  std::string resolve(const std::string& revision, Patience patience);  // To a commit.
  Listing list(const std::string& commit, Patience patience);

  // Completes and verifies `blob`. `on_tick` is called throughout, also while waiting.
  void download(const std::string& commit, const std::string& path, const HubFile& file, PartialBlob& blob,
                const std::function<void()>& on_tick);

  // The beginning of a file: it is read until `is_enough` holds, which is asked each time it has grown by half.
  std::string read_start(const std::string& commit, const std::string& path, const HubFile& file,
                         const std::function<bool(std::string_view start)>& is_enough);

 private:
  struct Document {
    std::string body;
    std::string next_url;
  };

  HttpResponse get(const HttpRequest& request);
  std::string file_url(const std::string& commit, const std::string& path) const;
  Document get_document(const std::string& url, const std::string& revision, Patience patience);
  void receive(const std::string& commit, const std::string& path, const HubFile& file, PartialBlob& blob,
               const std::function<void()>& on_tick);
  bool wait_to_retry(const HttpResponse& response, int failures, const std::function<void()>& on_tick) const;
  [[noreturn]] void fail_request(const HttpResponse& response, const std::string& revision,
                                 const std::string& what) const;
  [[noreturn]] void fail_gated() const;

  const HubSettings& settings_;
  std::string repository_;
  std::function<void()> on_wait_;
  HttpClient http_;
  bool token_refused_ = false;
  bool reached_ = false;  // Whether the Hub has answered yet.
};

}  // namespace stretto
