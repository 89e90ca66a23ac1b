#include "grammar/schema/references.h"

#include <charconv>
#include <string_view>

#include "base/json.h"

namespace stretto::grammar {
namespace {

std::string text_under(const Json& schema, const char* keyword) {
  const auto found = schema.find(keyword);
  return found != schema.end() && found->is_string() ? found->get<std::string>() : "";
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<unsigned char>(text[i]);
    if (byte == '%' && i + 2 < text.size()) {
      const char* digits = &text[i + 1];
      i += std::from_chars(digits, digits + 2, byte, 16).ptr - digits;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

bool is_before_draft_6(const std::string& dialect) {
  return dialect.find("draft-04") != std::string::npos || dialect.find("draft-03") != std::string::npos;
}

}  // namespace

References::References(const Json& root)
    : root_(root), id_keyword_(is_before_draft_6(text_under(root, "$schema")) ? "id" : "$id") {
  index(root, &root);
}

void References::index(const Json& value, const Json* resource) {
  if (!value.is_structured()) return;
  const std::string id = text_under(value, id_keyword_);
  if (id.starts_with('#')) {
    anchors_[{resource, id.substr(1)}] = &value;
  } else if (!id.empty()) {
    resources_[id.substr(0, id.find('#'))] = resource = &value;
  }
  if (const std::string anchor = text_under(value, "$anchor"); !anchor.empty()) anchors_[{resource, anchor}] = &value;
  if (value.contains("$ref")) resource_of_[&value] = resource;
  for (const Json& child : value) index(child, resource);
}

const Json* References::resolve(const Json& schema) const {
  const std::string uri = text_under(schema, "$ref");
  if (uri.empty()) return nullptr;
  const std::string address = uri.substr(0, uri.find('#'));
  const std::string fragment = percent_decoded(std::string_view(uri).substr(std::min(address.size() + 1, uri.size())));
  const Json* resource = address.empty() ? resource_of_.at(&schema) : nullptr;
  for (const auto& [known, candidate] : resources_) {
    const bool is_relative_to_it = resource == nullptr && known.ends_with('/' + address);
    if (known == address || is_relative_to_it) resource = candidate;
  }
  if (resource == nullptr) return nullptr;
  // Generators that label every schema with an id still mean the root.
  for (const Json* base : {resource, address.empty() ? &root_ : resource}) {
    if (const auto anchor = anchors_.find({base, fragment}); anchor != anchors_.end()) return anchor->second;
    try {
      return &base->at(Json::json_pointer(fragment));
    } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch): the caller reports it.
    }
  }
  return nullptr;
}

}  // namespace stretto::grammar
