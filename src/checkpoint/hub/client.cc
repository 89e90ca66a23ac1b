#include "checkpoint/hub/client.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

using namespace std::chrono_literals;
using Fault = HttpResponse::Fault;

constexpr int kMaxRetries = 5;
constexpr auto kFirstBackoff = 250ms;
constexpr auto kMaxBackoff = 310'000ms;  // The Hub counts requests in windows of five minutes.
constexpr auto kTickInterval = 50ms;
constexpr int kBriefTimeoutS = 3;
constexpr size_t kMaxDocumentBytes = 64'000'000;
constexpr int kMaxListingPages = 1000;

// The target of rel="next" in a Link header, or nothing.
std::string next_page(std::string_view links) {
  const size_t relation = links.find("rel=\"next\"");
  if (relation == std::string_view::npos) return "";
  const size_t open = links.rfind('<', relation);
  const size_t close = links.rfind('>', relation);
  return open < close && close != std::string_view::npos ? std::string(links.substr(open + 1, close - open - 1)) : "";
}

// A used-up quota is reported as `RateLimit: "api";r=0;t=55`, with the seconds until it is renewed.
std::chrono::seconds asked_pause(const HttpResponse& response) {
  const auto leading_seconds = [](std::string_view text) {
    int seconds = 0;
    std::from_chars(text.data(), text.data() + text.size(), seconds);
    return std::chrono::seconds(seconds);
  };
  constexpr std::string_view kUsedUp = ";r=0;t=";
  std::string limits = response.header("ratelimit");
  std::erase(limits, ' ');
  const size_t found = limits.find(kUsedUp);
  if (found == std::string::npos) return leading_seconds(response.header("retry-after"));
  return leading_seconds(std::string_view(limits).substr(found + kUsedUp.size())) + 1s;
}

HubFile parse_file(const Json& entry) {
  HubFile file{.size = entry.at("size").get<uint64_t>(), .git_sha1 = entry.at("oid").get<std::string>()};
  if (entry.contains("lfs") && !entry["lfs"].is_null()) file.lfs_sha256 = entry["lfs"].at("oid").get<std::string>();
  if (entry.contains("xetHash") && !entry["xetHash"].is_null()) file.xet_hash = entry["xetHash"].get<std::string>();
  return file;
}

}  // namespace

HubClient::HubClient(const HubSettings& settings, std::string repository, std::function<void()> on_wait)
    : settings_(settings),
      repository_(std::move(repository)),
      on_wait_(std::move(on_wait)),
      http_(settings.endpoint, settings.read_token()) {}

std::string HubClient::resolve(const std::string& revision, Patience patience) {
  const std::string url =
      strformat("{}/api/models/{}/revision/{}", settings_.endpoint, repository_, url_encode(revision, ""));
  const Json info = parse_json(get_document(url, revision, patience).body, "the Hub's answer");
  const auto commit = info.find("sha");
  if (commit == info.end() || !commit->is_string() || !is_commit(commit->get_ref<const std::string&>())) {
    fail("the Hub's answer for {} names no commit", repository_);
  }
  return commit->get<std::string>();
}

Listing HubClient::list(const std::string& commit, Patience patience) {
  std::string url =
      strformat("{}/api/models/{}/tree/{}?recursive=true&expand=false", settings_.endpoint, repository_, commit);
  Listing listing;
  for (int page = 0; !url.empty(); ++page) {
    if (page == kMaxListingPages) fail("the file list of {} is longer than {} pages", repository_, page);
    const Document document = get_document(url, commit, patience);
    try {
      for (const Json& entry : parse_json(document.body, "the Hub's file list")) {
        if (entry.at("type") != "file") continue;
        const auto path = entry.at("path").get<std::string>();
        const HubFile& file = listing[path] = parse_file(entry);
        if (file.lfs_sha256.starts_with('*')) fail_gated();  // The Hub masks hashes from those without access.
        if (!has_valid_hashes(file)) fail("the Hub lists {} of {} with a bad hash", printable(path), repository_);
      }
    } catch (const Json::exception&) {
      fail("the Hub's file list for {} has an unknown form", repository_);
    }
    url = document.next_url;
  }
  return listing;
}

void HubClient::download(const std::string& commit, const std::string& path, const HubFile& file, PartialBlob& blob,
                         const std::function<void()>& on_tick) {
  // The second try starts from nothing, in case the fault lay in bytes left by an earlier run.
  for (int attempt = 0; attempt < 2; ++attempt) {
    receive(commit, path, file, blob, on_tick);
    if (blob.finish()) return;
  }
  fail("{} of {} arrived damaged twice: it does not match its checksum", printable(path), repository_);
}

std::string HubClient::read_start(const std::string& commit, const std::string& path, const HubFile& file,
                                  const std::function<bool(std::string_view start)>& is_enough) {
  struct Enough : std::exception {};  // Ends the transfer.
  for (int failures = 0;; ++failures) {
    std::string start;
    size_t next_check = 1;
    const auto collect = [&](const HttpResponse& /*so_far*/, std::string_view bytes) {
      start += bytes.substr(0, file.size - start.size());
      if (start.size() < std::min<uint64_t>(next_check, file.size)) return;
      if (start.size() == file.size || is_enough(start)) throw Enough();
      next_check = start.size() + start.size() / 2;
    };
    HttpResponse response;
    try {
      response = get({file_url(commit, path), 0, settings_.download_timeout_s, collect, on_wait_});
    } catch (const Enough&) {
      return start;
    }
    if (response.succeeded()) return start;
    if (!wait_to_retry(response, failures, on_wait_)) {
      fail_request(response, commit, strformat("{} of {}", printable(path), repository_));
    }
  }
}

// The Hub refuses a token that has expired even where none is needed.
HttpResponse HubClient::get(const HttpRequest& request) {
  HttpResponse response = http_.get(request);
  reached_ |= response.status != 0;
  if (response.status != 401 || !http_.drop_token()) return response;
  token_refused_ = true;
  response = http_.get(request);
  if (response.status != 401)
    warn_once("the Hub refused the token in HF_TOKEN or from the last login; going on without it");
  return response;
}

std::string HubClient::file_url(const std::string& commit, const std::string& path) const {
  return strformat("{}/{}/resolve/{}/{}", settings_.endpoint, repository_, commit, url_encode(path, "/"));
}

HubClient::Document HubClient::get_document(const std::string& url, const std::string& revision, Patience patience) {
  const bool brief = patience == Patience::kBrief;
  const int timeout_s = brief ? std::min(kBriefTimeoutS, settings_.metadata_timeout_s) : settings_.metadata_timeout_s;
  for (int failures = 0;; ++failures) {
    std::string body;
    const auto collect = [&](const HttpResponse& /*so_far*/, std::string_view bytes) {
      body += bytes;
      if (body.size() > kMaxDocumentBytes) fail("the Hub's answer is larger than {}", format_bytes(kMaxDocumentBytes));
    };
    const HttpResponse response = get({.url = url, .timeout_s = timeout_s, .on_content = collect});
    if (response.succeeded()) return {std::move(body), next_page(response.header("link"))};
    if (brief || !wait_to_retry(response, failures, on_wait_)) fail_request(response, revision, repository_);
  }
}

void HubClient::receive(const std::string& commit, const std::string& path, const HubFile& file, PartialBlob& blob,
                        const std::function<void()>& on_tick) {
  const std::string url = file_url(commit, path);
  const std::string what = strformat("{} of {}", printable(path), repository_);
  uint64_t furthest = blob.size();
  int failures = 0;
  while (blob.size() < file.size) {
    bool started = false;
    const auto store = [&](const HttpResponse& so_far, std::string_view bytes) {
      if (!std::exchange(started, true) && so_far.status == 200) blob.restart();  // The server ignores ranges.
      if (bytes.size() > file.size - blob.size()) {
        blob.restart();
        fail("{} arrived longer than the {} bytes that the Hub lists", what, file.size);
      }
      blob.append(bytes);
      on_tick();
    };
    HttpResponse response = get({url, blob.size(), settings_.download_timeout_s, store, on_tick});
    if (blob.size() == file.size) return;
    if (response.succeeded()) response = {.fault = Fault::kInterrupted, .fault_message = "it ended early"};
    if (blob.size() > furthest) failures = 0;
    furthest = std::max(furthest, blob.size());
    if (!wait_to_retry(response, failures++, on_tick)) fail_request(response, commit, what);
  }
}

bool HubClient::wait_to_retry(const HttpResponse& response, int failures, const std::function<void()>& on_tick) const {
  const int status = response.status;
  const bool overloaded = status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
  // With no network at all, saying so at once serves the user better than waiting.
  const bool dropped = response.fault == Fault::kInterrupted || (response.fault == Fault::kUnreachable && reached_);
  if (failures == kMaxRetries || !(overloaded || dropped)) return false;

  const auto pause =
      std::clamp<std::chrono::milliseconds>(asked_pause(response), kFirstBackoff * (1 << failures), kMaxBackoff);
  for (auto waited = 0ms; waited < pause; waited += kTickInterval) {
    on_tick();
    std::this_thread::sleep_for(kTickInterval);
  }
  return true;
}

void HubClient::fail_request(const HttpResponse& response, const std::string& revision, const std::string& what) const {
  if (response.fault != Fault::kNone) {
    if (reached_) fail("cannot download {}: {}", what, response.fault_message);
    throw HubUnreachable(ErrorKind::kFailure,
                         strformat("{} is not a folder here or in the cache, and the Hub cannot be reached: {}",
                                   repository_, response.fault_message));
  }
  const std::string code = response.header("x-error-code");
  const std::string message = response.header("x-error-message");
  if (code == "GatedRepo") fail_gated();
  if (code == "RevisionNotFound") fail("{} has no revision {}", repository_, printable(revision));
  if (token_refused_ && response.status == 401) {
    fail("the Hub refused the token, and has no public model {}; set HF_TOKEN to a valid token", repository_);
  }
  // The Hub does not tell strangers whether a repository is missing or private.
  if (code == "RepoNotFound" || (what == repository_ && (response.status == 401 || response.status == 404))) {
    fail("{} is neither a folder here nor a model on the Hub (for a private one, set HF_TOKEN)", repository_);
  }
  fail("cannot download {}: the Hub answered with status {}{}", what, response.status,
       message.empty() ? "" : strformat(" ({})", printable(message)));
}

void HubClient::fail_gated() const {
  if (token_refused_) fail("{} is gated, and the Hub refused the token; set HF_TOKEN to a valid one", repository_);
  fail("{} is gated: accept its terms on its Hub page, and set HF_TOKEN to a token of that account", repository_);
}

}  // namespace stretto
