#include "server/server.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <ctime>
#include <thread>

#include "base/error.h"
#include "server/completion.h"
#include "server/page/page.h"

namespace stretto::server {
namespace {

constexpr std::chrono::milliseconds kStopPollInterval{20};
constexpr std::string_view kModelPrefix = "/v1/models/";

// The routes, and what they share.
class Api {
 public:
  Api(Engine& engine, const ServerOptions& options, bool on_loopback, const Log& log)
      : engine_(engine),
        log_(log),
        access_(options.access, on_loopback),
        model_name_(options.model_name.empty() ? engine.info().name : options.model_name),
        defaults_(parse_json(options.defaults, "the default options")),
        max_choices_(options.max_queue > 0 ? std::min(kMaxChoices, options.max_queue) : kMaxChoices) {}

  HttpResponse answer(const HttpRequest& request) {
    const Route* route = find_route(request.path);
    HttpResponse response;
    try {
      response = dispatch(route, request);
    } catch (const std::exception&) {
      response = report_failure();
    }
    if (route != nullptr && response.status == 405) response.headers.emplace_back("Allow", route->method);
    response.headers.emplace_back("Cache-Control", "no-store");
    response.headers.emplace_back("X-Content-Type-Options", "nosniff");
    access_.share(request, response);
    metrics_.count_response(route != nullptr ? route->path : "other", response.status);
    return response;
  }

  void drain() { draining_ = true; }

 private:
  struct Route {
    std::string_view method;
    std::string_view path;
    HttpResponse (Api::*answer)(const HttpRequest&);
  };

  static const Route* find_route(std::string_view path) {
    static constexpr std::array<Route, 8> kRoutes = {{
        {"POST", "/v1/chat/completions", &Api::complete_chat},
        {"POST", "/v1/completions", &Api::complete_text},
        {"GET", "/v1/models", &Api::list_models},
        {"GET", kModelPrefix, &Api::describe_model},
        {"POST", "/tokenize", &Api::tokenize},
        {"POST", "/detokenize", &Api::detokenize},
        {"GET", "/health", &Api::health},
        {"GET", "/metrics", &Api::report_metrics},
    }};
    if (path.ends_with('/')) path.remove_suffix(1);
    const auto route = std::ranges::find(kRoutes, path.starts_with(kModelPrefix) ? kModelPrefix : path, &Route::path);
    return route != kRoutes.end() ? &*route : nullptr;
  }

  HttpResponse dispatch(const Route* route, const HttpRequest& request) {
    access_.check_site(request);
    if (request.method == "OPTIONS") return {.status = 204};  // A browser asks this without the key.
    if (request.method == "GET") {
      if (std::optional<HttpResponse> file = page_file(request.path)) return std::move(*file);
    }
    if (route == nullptr || route->answer != &Api::health) access_.check_key(request);
    if (route == nullptr) {
      const bool lacks_version = find_route(strformat("/v1{}", request.path)) != nullptr;
      throw HttpError(404, strformat("there is no route {:.200}{}", request.path,
                                     lacks_version ? "; end the client's base URL with /v1" : ""));
    }
    if (request.method != route->method) throw HttpError(405, strformat("{} takes {}", route->path, route->method));
    if (draining_ && route->answer != &Api::report_metrics) throw HttpError(503, "the server is shutting down");
    return (this->*route->answer)(request);
  }

  HttpResponse report_failure() const {
    const HttpError error = current_error();
    if (error.status == 500) log_(strformat("A request failed: {}", error.what()));
    return error_response(error);
  }

  HttpResponse complete_chat(const HttpRequest& request) { return complete(Endpoint::kChat, request); }
  HttpResponse complete_text(const HttpRequest& request) { return complete(Endpoint::kText, request); }

  HttpResponse complete(Endpoint endpoint, const HttpRequest& request) {
    std::shared_ptr<Completion> completion;
    bool streams = false;
    {  // The request may be megabytes of images, and is not needed while the reply forms.
      const Call call(endpoint, parse_body(request.read_body()), defaults_, max_choices_);
      completion = std::make_shared<Completion>(engine_, metrics_, call, model_name_, request.client_left);
      streams = call.shape().stream;
    }
    if (!streams) return json_response(completion->whole());
    const auto stream = [this, completion](const Send& send) {
      try {
        completion->stream(send);
      } catch (const std::exception&) {
        send("data: " + report_failure().body + "\n\n");
      }
    };
    return {.content_type = "text/event-stream", .stream = stream, .headers = {{"X-Accel-Buffering", "no"}}};
  }

  Json model() const {
    const ModelInfo& info = engine_.info();
    return {{"id", model_name_},
            {"object", "model"},
            {"created", started_},
            {"owned_by", "stretto"},
            {"family", info.family},
            {"methods", info.methods},
            {"device", info.device},
            {"max_model_len", info.max_context},
            {"takes_images", info.takes_images}};
  }

  HttpResponse list_models(const HttpRequest& /*request*/) {
    return json_response({{"object", "list"}, {"data", Json::array({model()})}});
  }

  HttpResponse describe_model(const HttpRequest& request) {
    if (request.path.substr(kModelPrefix.size()) != model_name_) {
      throw HttpError(404, strformat("the only model here is {}", model_name_), "model", "model_not_found");
    }
    return json_response(model());
  }

  HttpResponse tokenize(const HttpRequest& request) {
    Json fields = parse_body(request.read_body());
    const Endpoint endpoint = fields.contains("messages") ? Endpoint::kChat : Endpoint::kText;
    const Call call(endpoint, std::move(fields), defaults_, 1);
    try {
      const std::vector<int32_t> tokens = engine_.tokenize(call.engine_request(0));
      return json_response(
          {{"count", tokens.size()}, {"max_model_len", engine_.info().max_context}, {"tokens", tokens}});
    } catch (const Error&) {
      throw call.explain(current_error());
    }
  }

  HttpResponse detokenize(const HttpRequest& request) {
    Json fields = parse_body(request.read_body());
    fields.erase("model");
    const uint64_t vocab_size = engine_.info().vocab_size;
    const auto is_token = [vocab_size](const Json& id) {
      return id.is_number_unsigned() && id.get<uint64_t>() < vocab_size;
    };
    const Json& tokens = fields["tokens"];
    if (!tokens.is_array() || !std::all_of(tokens.begin(), tokens.end(), is_token)) {
      throw HttpError(400, strformat("tokens must be a list of token ids from 0 to {}", vocab_size - 1), "tokens");
    }
    if (fields.size() > 1) throw HttpError(400, "/detokenize takes only tokens and model");
    return json_response({{"prompt", engine_.detokenize(tokens.get<std::vector<int32_t>>())}});
  }

  HttpResponse health(const HttpRequest& /*request*/) { return json_response({{"status", "ok"}}); }

  HttpResponse report_metrics(const HttpRequest& /*request*/) {
    return {.content_type = "text/plain; version=0.0.4; charset=utf-8", .body = metrics_.report(engine_.load())};
  }

  Engine& engine_;
  const Log& log_;
  Access access_;
  std::string model_name_;
  Json defaults_;
  int max_choices_;
  int64_t started_ = std::time(nullptr);
  Metrics metrics_;
  std::atomic<bool> draining_ = false;
};

ServerOptions checked(ServerOptions options) {
  if (options.host.empty()) reject("the host to listen on is empty; 0.0.0.0 is every interface");
  if (options.port > UINT16_MAX) reject("a port is at most {}, not {}", UINT16_MAX, options.port);
  options.access.hosts.push_back(options.host.find(':') == std::string::npos ? options.host : "localhost");
  options.access = Access::normalized(std::move(options.access));
  return options;
}

}  // namespace

Server::Server(ServerOptions options)
    : options_(checked(std::move(options))),
      http_(options_.host, options_.port, std::chrono::seconds(options_.client_timeout_seconds)) {}

void Server::run(Engine& engine, const std::function<bool()>& should_stop, const Log& log) {
  Api api(engine, options_, http_.listens_on_loopback(), log);
  if (!http_.listens_on_loopback() && options_.access.api_key.empty()) {
    log("Without --api-key, anyone who can reach this address can use the model");
  }
  const bool is_ipv6 = options_.host.find(':') != std::string::npos;
  log(strformat("Serving {} on {} at http://{}:{}", engine.info().name, engine.info().device,
                is_ipv6 ? "[" + options_.host + "]" : options_.host, http_.port()));
  http_.start([&api](const HttpRequest& request) { return api.answer(request); });

  while (!should_stop() && http_.accepting()) std::this_thread::sleep_for(kStopPollInterval);
  const bool failed = !http_.accepting();
  api.drain();
  if (!http_.idle()) log("Finishing the open requests; a second signal stops at once");
  while (!http_.idle()) std::this_thread::sleep_for(kStopPollInterval);
  http_.stop();
  if (failed) fail("the listening socket failed");
}

}  // namespace stretto::server
