#include <cstdlib>
#include <new>

#include "cli/arguments.h"
#include "cli/interrupt.h"
#include "cli/output.h"

namespace stretto::cli {

int run(const PrintCommand& command) {
  Output::results().write(command.text);
  return kExitSuccess;
}

namespace {

int run_command_line(int argc, const char* const* argv) {
  try {
    return std::visit([](const auto& command) { return run(command); }, parse_arguments(argc, argv));
  } catch (const Error& error) {
    report_error(error.what());
    return error.kind() == ErrorKind::kInvalidArgument ? kExitWrongCall : kExitFailure;
  } catch (const std::bad_alloc&) {
    report_error("out of memory");
  } catch (const std::exception& error) {
    report_error(error.what());
  }
  return kExitFailure;
}

}  // namespace
}  // namespace stretto::cli

int main(int argc, char** argv) {
  // The ncurses that comes with the program knows only the folder where it was first installed, which is the last,
  // empty entry. The environment may change only while there is one thread.
  setenv("TERMINFO_DIRS", "/etc/terminfo:/lib/terminfo:/usr/share/terminfo:", /*overwrite=*/0);
  const int status = stretto::cli::run_command_line(argc, argv);
  stretto::cli::raise_deferred_signal();
  return status;
}
