#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/stop_strings.h"

namespace stretto::reply {

// A reply's content or its reasoning, up to the first stop string. Blanks are held back until it is known whether they
// lie between words, where they stay, or between a marker and either end of the field, where they go.
class Field {
 public:
  // A `verbatim` field keeps all its blanks.
  Field(std::vector<std::string> stops, bool verbatim) : stops_(std::move(stops)), verbatim_(verbatim) {}

  // Each appends to `out` what can no longer change.
  void write(std::string_view text, std::string& out);
  void note_marker(std::string& out);
  void finish(std::string& out);

  void resume() { started_ = true; }  // For a field whose beginning is in the prompt.
  void watch_for_stops(bool watches) { watches_ = watches; }

  bool started() const { return started_; }      // Whether it has more than blanks.
  bool at_marker() const { return at_marker_; }  // Whether only blanks have come since a marker.
  bool at_line_start() const { return line_.empty(); }
  bool in_code() const { return in_fence_ || after_backtick_; }  // In Markdown's sense.
  const StopStrings& stops() const { return stops_; }

 private:
  void follow_markdown(std::string_view text);
  void release(std::string_view text, std::string& out);

  StopStrings stops_;
  bool verbatim_;
  bool watches_ = true;
  bool started_ = false;
  bool at_marker_ = false;
  std::string leading_;   // Blanks at the start or after a marker, which the stop strings have not seen.
  std::string trailing_;  // Blanks after a word, which they have.
  std::string line_;      // The first three characters of the line, after its indentation.
  bool in_fence_ = false;
  bool after_backtick_ = false;
};

}  // namespace stretto::reply
