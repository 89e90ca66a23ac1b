/* Stretto's C API. Options, requests and results are JSON text, with the names that docs/options.md lists.
 *
 * Any thread may use an engine. One thread at a time reads a generation, while any other may cancel it. Strings are
 * UTF-8. Within one API version, functions and trailing struct fields are only ever added. */
#ifndef STRETTO_STRETTO_H
#define STRETTO_STRETTO_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming): C's conventions. */

#define STRETTO_API_VERSION 1

typedef enum stretto_status {
  STRETTO_OK = 0,
  STRETTO_DONE = 1,    /* There are no more events. */
  STRETTO_TIMEOUT = 2, /* There is no event yet. */
  STRETTO_INVALID_ARGUMENT = -1,
  STRETTO_BUSY = -2,
  STRETTO_FAILURE = -3
} stretto_status;

typedef struct stretto_engine stretto_engine;
typedef struct stretto_generation stretto_generation;

/* What a reply grew by. It belongs to its generation, and lasts until the next call on that. */
typedef struct stretto_event {
  const char* text;
  size_t text_size; /* The text may hold zero bytes. */
  const char* json; /* {"text", "reasoning_content", "tool_calls", "token_ids", "logprobs",
                       "top_logprobs", "frame"} */
} stretto_event;

/* Reports a download. Anything but 0 stops it. */
typedef int (*stretto_progress)(void* user, const char* file, uint64_t done_bytes, uint64_t total_bytes);

/* NOLINTEND(readability-identifier-naming) */

/* The STRETTO_API_VERSION that the library was built with, and its release, such as "0.1.0". */
int stretto_api_version(void);
const char* stretto_version(void);

/* The cause of this thread's last negative status. */
const char* stretto_last_error(void);

/* `options` is an object with "model" and any other field of stretto::EngineOptions. `progress` may be null. */
stretto_status stretto_engine_open(const char* options, stretto_progress progress, void* user, stretto_engine** engine);

/* Cancels what is still running. Generations stay readable, and must still be freed. Null is ignored. */
void stretto_engine_close(stretto_engine* engine);

/* An object with the fields of stretto::ModelInfo. It lasts as long as the engine. */
const char* stretto_engine_info(const stretto_engine* engine);

/* The tokens that stretto_submit would take as the prompt of `request`. `*count` is how many there are; if that is more
 * than `capacity`, only the first `capacity` were written. With a capacity of 0 the buffer may be null. */
stretto_status stretto_tokenize(const stretto_engine* engine, const char* request, int32_t* tokens, size_t capacity,
                                size_t* count);

/* The text of `count` tokens, special ones included, with no zero byte after it. `*size` and `capacity` work likewise.
 */
stretto_status stretto_detokenize(const stretto_engine* engine, const int32_t* tokens, size_t count, char* text,
                                  size_t capacity, size_t* size);

stretto_status stretto_submit(stretto_engine* engine, const char* request, stretto_generation** generation);

/* Waits for the next event, without limit if `timeout_ms` is negative. */
stretto_status stretto_next(stretto_generation* generation, int timeout_ms, const stretto_event** event);

/* Waits for the end. The result lasts as long as the generation. */
stretto_status stretto_result(stretto_generation* generation, const char** result);

void stretto_cancel(stretto_generation* generation);

/* Also cancels it. Null is ignored. */
void stretto_generation_free(stretto_generation* generation);

#ifdef __cplusplus
}
#endif

#endif
