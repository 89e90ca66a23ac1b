#include "server/api.h"

#include <algorithm>
#include <ctime>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "server/anthropic/anthropic.h"
#include "server/completion.h"
#include "server/openai/openai.h"
#include "server/openai/shapes.h"
#include "server/page/page.h"
#include "server/request_log.h"

namespace stretto::server {
namespace {

constexpr std::string_view kModelPrefix = "/v1/models/";
constexpr size_t kResponseStoreBytes = size_t{128} << 20;

// What a protocol calls one of the engine's fields.
struct FieldName {
  std::string_view engine;
  std::string_view wire;
};

constexpr FieldName kTextNames[] = {{"prompt_token_ids", "prompt"}};
constexpr FieldName kResponsesNames[] = {
    {"messages", "input"}, {"max_tokens", "max_output_tokens"}, {"response_format", "text.format"}};

HttpResponse json_response(const Json& body) { return {.content_type = "application/json", .body = dump_json(body)}; }

HttpResponse error_response(int status, const Json& body) {
  HttpResponse response = json_response(body);
  response.status = status;
  if (status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (status == 429 || status == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

bool speaks_anthropic(const HttpRequest& request) {
  if (request.path.starts_with("/v1/messages")) return true;
  return !request.header("anthropic-version").empty() && (request.method == "GET" || !request.path.starts_with("/v1/"));
}

std::string iso_time(std::time_t time) {
  std::tm utc{};
  std::string text(sizeof "2000-01-01T00:00:00Z", '\0');
  text.resize(std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&time, &utc)));
  return text;
}

}  // namespace

struct Api::Route {
  std::string_view method;
  std::string_view path;
  HttpResponse (Api::*answer)(const Exchange&);
  std::string_view id_prefix = "req_";
  std::span<const FieldName> field_names;
};

// One request on its way through the server.
struct Api::Exchange {
  const HttpRequest& request;
  const Route* route;  // Null if there is none for its path.
  std::shared_ptr<RequestLog> log;
};

const Api::Route* Api::find_route(std::string_view path) {
  static constexpr Route kRoutes[] = {
      {"POST", "/v1/chat/completions", &Api::complete_chat, "chatcmpl-"},
      {"POST", "/v1/completions", &Api::complete_text, "cmpl-", kTextNames},
      {"POST", "/v1/responses", &Api::create_response, "resp_", kResponsesNames},
      {"POST", "/v1/responses/input_tokens", &Api::count_response_tokens, "req_", kResponsesNames},
      {"POST", "/v1/messages", &Api::create_message, "msg_"},
      {"POST", "/v1/messages/count_tokens", &Api::count_message_tokens},
      {"POST", "/tokenize", &Api::tokenize, "req_", kTextNames},
      {"POST", "/detokenize", &Api::detokenize},
      {"GET", "/v1/models", &Api::list_models},
      {"GET", kModelPrefix, &Api::describe_model},
      {"GET", "/health", &Api::health},
      {"GET", "/version", &Api::report_version},
      {"GET", "/metrics", &Api::report_metrics},
  };
  if (path.ends_with('/')) path.remove_suffix(1);
  const Route* route = std::ranges::find(kRoutes, path.starts_with(kModelPrefix) ? kModelPrefix : path, &Route::path);
  return route != std::end(kRoutes) ? route : nullptr;
}

Api::Api(EngineCore& engine, const ServerOptions& options, bool on_loopback)
    : engine_(engine),
      access_(options.access, on_loopback),
      model_name_(options.model_name.empty() ? engine.info().name : options.model_name),
      max_choices_(options.max_queue > 0 ? std::min(kMaxChoices, options.max_queue) : kMaxChoices),
      started_(std::time(nullptr)),
      responses_(kResponseStoreBytes) {}

HttpResponse Api::answer(const HttpRequest& request) {
  const Route* route = find_route(request.path);
  const auto log =
      std::make_shared<RequestLog>(make_id(route != nullptr ? route->id_prefix : "req_"), request.method, request.path);
  // Monitors and browsers send these all the time.
  if (request.method != "POST") log->level = LogLevel::kDebug;
  const bool is_anthropic = speaks_anthropic(request);
  HttpResponse response;
  try {
    response = dispatch({request, route, log});
    log->status = response.status;
  } catch (const std::exception&) {
    const HttpError error = explain_failure(route);
    log->note(error);
    response = error_response(error.status, is_anthropic ? anthropic_error(error, log->id) : openai_error(error));
  }
  if (route != nullptr && response.status == 405) response.headers.emplace_back("Allow", route->method);
  response.headers.emplace_back(is_anthropic ? "Request-Id" : "X-Request-Id", log->id);
  response.headers.emplace_back("Cache-Control", "no-store");
  response.headers.emplace_back("X-Content-Type-Options", "nosniff");
  access_.share(request, response);
  metrics_.count_response(route != nullptr ? route->path : "other", response.status);
  return response;
}

HttpResponse Api::refuse(const HttpError& error) {
  RequestLog(make_id("req_"), "-", "-").note(error);
  metrics_.count_response("other", error.status);
  return error_response(error.status, openai_error(error));
}

HttpResponse Api::dispatch(const Exchange& exchange) {
  const HttpRequest& request = exchange.request;
  const Route* route = exchange.route;
  access_.check_site(request);
  if (request.method == "OPTIONS") return {.status = 204};  // A browser asks this without the key.
  if (request.method == "GET") {
    if (std::optional<HttpResponse> file = page_file(request.path)) return std::move(*file);
  }
  if (route == nullptr || route->answer != &Api::health) access_.check_key(request);
  if (route == nullptr) {
    const bool lacks_version = find_route(strformat("/v1{}", request.path)) != nullptr;
    const char* advice = lacks_version                         ? "; end the client's base URL with /v1"
                         : request.path.starts_with("/v1/v1/") ? "; leave /v1 out of the client's base URL"
                                                               : "";
    throw HttpError(404, strformat("there is no route {:.200}{}", request.path, advice));
  }
  if (request.method != route->method) throw HttpError(405, strformat("{} takes {}", route->path, route->method));
  if (route->answer != &Api::report_metrics) check_not_draining();
  return (this->*route->answer)(exchange);
}

// What the exception being handled means to a client.
HttpError Api::explain_failure(const Route* route) const {
  try {
    throw;
  } catch (const HttpError& error) {
    return error;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kDeviceFailed) return {503, error.what(), "", "device_failed"};
    if (error.kind() == ErrorKind::kBusy) return {429, error.what(), "", "queue_full"};
    if (error.kind() != ErrorKind::kInvalidArgument) return {500, error.what()};
    std::string param = error.field();
    for (const FieldName& name : route != nullptr ? route->field_names : std::span<const FieldName>()) {
      if (name.engine == error.field()) param = name.wire;
    }
    if (error.code() != ErrorCode::kContextLength) return {400, error.what(), param};
    // Clients shorten the conversation when they see this. Some go by the code, and some by Anthropic's or OpenAI's
    // words.
    return {400,
            strformat("The prompt is too long. This model's maximum context length is {} tokens: {}",
                      engine_.info().max_context, error.what()),
            param, "context_length_exceeded"};
  } catch (const std::bad_alloc&) {
    return {500, "out of memory"};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

void Api::check_not_draining() const {
  if (draining_) throw HttpError(503, "the server is shutting down", "", "shutting_down");
}

Fields Api::read_fields(const Exchange& exchange) const {
  const std::string body = exchange.request.read_body();
  check_not_draining();  // A drain does not wait for a body, so one may have begun meanwhile.
  return Fields::parse(body);
}

CallContext Api::call_context(const Exchange& exchange) const {
  return {engine_, exchange.log->id, model_name_, std::time(nullptr), max_choices_};
}

HttpResponse Api::complete(const Exchange& exchange, Call call) {
  const Client client = exchange.request.client;
  const bool streams = call.stream;
  std::shared_ptr<Completion> completion;
  try {
    completion = std::make_shared<Completion>(engine_, metrics_, std::move(call), client,
                                              [this, client] { return draining_ || client.has_left(); });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kBusy) throw;
    check_not_draining();
    if (client.has_left()) throw_client_left();
    throw;
  }

  const std::shared_ptr<RequestLog> log = exchange.log;
  log->summarize = [completion] { return completion->summary(); };
  if (!streams) return json_response(completion->whole());
  const auto stream = [this, completion, log, route = exchange.route](const Send& send) {
    try {
      completion->stream(send);
    } catch (const std::exception&) {
      const HttpError error = explain_failure(route);
      log->note(error);
      if (error.status != kClientClosedRequest) completion->send_failure(error, send);
    }
  };
  return {.content_type = "text/event-stream", .stream = stream, .headers = {{"X-Accel-Buffering", "no"}}};
}

HttpResponse Api::complete_chat(const Exchange& exchange) {
  return complete(exchange, read_chat_call(read_fields(exchange), call_context(exchange)));
}

HttpResponse Api::complete_text(const Exchange& exchange) {
  return complete(exchange, read_text_call(read_fields(exchange), call_context(exchange)));
}

HttpResponse Api::create_response(const Exchange& exchange) {
  return complete(exchange, read_responses_call(read_fields(exchange), call_context(exchange), responses_));
}

HttpResponse Api::create_message(const Exchange& exchange) {
  return complete(exchange, read_messages_call(read_fields(exchange), call_context(exchange)));
}

HttpResponse Api::count_response_tokens(const Exchange& exchange) {
  const Call call = read_responses_call(read_fields(exchange), call_context(exchange), responses_);
  return json_response(
      {{"object", "response.input_tokens"}, {"input_tokens", engine_.tokenize(call.requests.front()).size()}});
}

HttpResponse Api::count_message_tokens(const Exchange& exchange) {
  const Call call = read_messages_call(read_fields(exchange), call_context(exchange));
  return json_response({{"input_tokens", engine_.tokenize(call.requests.front()).size()}});
}

HttpResponse Api::tokenize(const Exchange& exchange) {
  Fields fields = read_fields(exchange);
  CallContext context = call_context(exchange);
  context.max_choices = 1;
  const auto read_call = fields.has("messages") ? read_chat_call : read_text_call;
  const std::vector<int32_t> tokens = engine_.tokenize(read_call(std::move(fields), context).requests.front());
  return json_response({{"count", tokens.size()}, {"max_model_len", engine_.info().max_context}, {"tokens", tokens}});
}

HttpResponse Api::detokenize(const Exchange& exchange) {
  Fields fields = read_fields(exchange);
  const uint64_t vocab_size = engine_.info().vocab_size;
  const auto is_token = [vocab_size](const Json& id) {
    return id.is_number_unsigned() && id.get<uint64_t>() < vocab_size;
  };
  const Json tokens = fields.take("tokens");
  if (!tokens.is_array() || !std::all_of(tokens.begin(), tokens.end(), is_token)) {
    fields.refuse("tokens", strformat("must be a list of token ids from 0 to {}", vocab_size - 1));
  }
  fields.drop({"model"});
  fields.check_all_taken();
  return json_response({{"prompt", engine_.detokenize(tokens.get<std::vector<int32_t>>())}});
}

Json Api::model(const Exchange& exchange) const {
  const ModelInfo& info = engine_.info();
  Json model = {{"id", model_name_},
                {"object", "model"},
                {"created", started_},
                {"owned_by", "stretto"},
                {"family", info.family},
                {"methods", info.methods},
                {"device", info.device},
                {"max_model_len", info.max_context},
                {"takes_images", info.takes_images}};
  if (speaks_anthropic(exchange.request)) {
    model.update({{"type", "model"},
                  {"display_name", model_name_},
                  {"created_at", iso_time(started_)},
                  {"lifecycle", "active"},
                  {"max_input_tokens", info.max_context}});
  }
  return model;
}

HttpResponse Api::list_models(const Exchange& exchange) {
  Json list = {{"object", "list"}, {"data", Json::array({model(exchange)})}};
  if (speaks_anthropic(exchange.request)) {
    list.update({{"has_more", false}, {"first_id", model_name_}, {"last_id", model_name_}});
  }
  return json_response(list);
}

HttpResponse Api::describe_model(const Exchange& exchange) {
  if (exchange.request.path.substr(kModelPrefix.size()) != model_name_) {
    throw HttpError(404, strformat("the only model here is {}", model_name_), "model", "model_not_found");
  }
  return json_response(model(exchange));
}

HttpResponse Api::health(const Exchange& /*exchange*/) {
  if (const std::string failure = engine_.load().failure; !failure.empty()) {
    throw HttpError(503, strformat("the device has failed: {}", failure), "", "device_failed");
  }
  return json_response({{"status", "ok"}});
}

HttpResponse Api::report_version(const Exchange& /*exchange*/) { return json_response({{"version", version()}}); }

HttpResponse Api::report_metrics(const Exchange& /*exchange*/) {
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8", .body = metrics_.report(engine_.load())};
}

}  // namespace stretto::server
