// The routes, and what they share.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "engine/engine_core.h"
#include "server/http/access.h"
#include "server/metrics.h"
#include "server/openai/response_store.h"
#include "server/server.h"
#include "server/wire/fields.h"
#include "server/wire/wire_format.h"

namespace stretto::server {

// Any thread may call any function.
class Api {
 public:
  Api(EngineCore& engine, const ServerOptions& options, bool on_loopback);

  // As in HttpHandlers.
  HttpResponse answer(const HttpRequest& request);
  HttpResponse refuse(const HttpError& error);

  // From now on, new requests and those that are still being prepared get a 503.
  void drain() { draining_ = true; }

 private:
  struct Route;
  struct Exchange;

  static const Route* find_route(std::string_view path);
  HttpResponse dispatch(const Exchange& exchange);
  HttpError explain_failure(const Route* route) const;
  void check_not_draining() const;

  Fields read_fields(const Exchange& exchange) const;
  CallContext call_context(const Exchange& exchange) const;
  HttpResponse complete(const Exchange& exchange, Call call);
  Json model(const Exchange& exchange) const;

  HttpResponse complete_chat(const Exchange& exchange);
  HttpResponse complete_text(const Exchange& exchange);
  HttpResponse create_response(const Exchange& exchange);
  HttpResponse create_message(const Exchange& exchange);
  HttpResponse count_response_tokens(const Exchange& exchange);
  HttpResponse count_message_tokens(const Exchange& exchange);
  HttpResponse tokenize(const Exchange& exchange);
  HttpResponse detokenize(const Exchange& exchange);
  HttpResponse list_models(const Exchange& exchange);
  HttpResponse describe_model(const Exchange& exchange);
  HttpResponse health(const Exchange& exchange);
  HttpResponse report_version(const Exchange& exchange);
  HttpResponse report_metrics(const Exchange& exchange);

  EngineCore& engine_;
  Access access_;
  std::string model_name_;
  int max_choices_;
  int64_t started_;
  Metrics metrics_;
  ResponseStore responses_;
  std::atomic<bool> draining_ = false;
};

}  // namespace stretto::server
