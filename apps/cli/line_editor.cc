#include "cli/line_editor.h"

#include <langinfo.h>

#include <clocale>
#include <cstdio>

#include "base/error.h"
#include "cli/input.h"
#include "cli/interrupt.h"
#include "cli/output.h"

namespace stretto::cli {
namespace {

constexpr int kHistoryEntries = 1000;

// libedit drops what the locale cannot encode, and containers often set none.
void use_utf8_locale() {
  std::setlocale(LC_CTYPE, "");
  if (std::string_view(nl_langinfo(CODESET)) != "UTF-8") std::setlocale(LC_CTYPE, "C.UTF-8");
}

char* current_prompt(EditLine* editor) {
  void* prompt = nullptr;
  el_get(editor, EL_CLIENTDATA, &prompt);
  return static_cast<std::string*>(prompt)->data();
}

}  // namespace

LineEditor::LineEditor() : history_(history_init(), history_end), editor_(nullptr, el_end) {
  use_utf8_locale();
  editor_.reset(el_init("stretto", stdin, stderr, stderr));
  if (!editor_ || !history_) fail("cannot start the line editor");
  HistEvent event;
  history(history_.get(), &event, H_SETSIZE, kHistoryEntries);
  history(history_.get(), &event, H_SETUNIQUE, 1);
  el_set(editor_.get(), EL_EDITOR, "emacs");
  el_set(editor_.get(), EL_HIST, history, history_.get());
  el_set(editor_.get(), EL_CLIENTDATA, &prompt_);
  el_set(editor_.get(), EL_PROMPT, current_prompt);
  el_set(editor_.get(), EL_SIGNAL, 1);
  el_set(editor_.get(), EL_BIND, "^I", "ed-insert", nullptr);  // Pasted code keeps its tabs.
  el_source(editor_.get(), nullptr);
}

std::optional<std::string> LineEditor::read_message() {
  const InterruptScope interruptible;
  el_resize(editor_.get());
  std::string message;
  for (prompt_ = "> ";; prompt_ = ". ") {
    int length = 0;
    const char* line = el_gets(editor_.get(), &length);
    if (line == nullptr) {
      Output::messages().write("\n");
      return dismiss_ctrl_c() ? std::optional<std::string>("") : std::nullopt;
    }
    message += line;
    if (message.ends_with("\\\n")) {
      message.erase(message.size() - 2, 1);
    } else if (!message.ends_with('\n') || !input_is_waiting()) {
      break;
    }
  }
  if (message.ends_with('\n')) message.pop_back();
  HistEvent event;
  if (!message.empty()) history(history_.get(), &event, H_ENTER, message.c_str());
  return message;
}

}  // namespace stretto::cli
