/* Streams one reply: stream_c '{"model": "MODEL"}' */

#include <stdio.h>
#include <stretto/stretto.h>

int main(int argc, char** argv) {
  const char* request =
      "{\"messages\": [{\"role\": \"user\", \"content\": \"Count from 3 to 9.\"}], \"max_tokens\": 64}";
  stretto_engine* engine = NULL;
  stretto_generation* generation = NULL;
  const stretto_event* event = NULL;

  stretto_status status = stretto_engine_open(argc == 2 ? argv[1] : "{}", NULL, NULL, &engine);
  if (status == STRETTO_OK) status = stretto_submit(engine, request, &generation);
  while (status == STRETTO_OK && (status = stretto_next(generation, -1, &event)) == STRETTO_OK) {
    fwrite(event->text, 1, event->text_size, stdout);
    fflush(stdout);
  }
  if (status == STRETTO_DONE) {
    putchar('\n');
  } else {
    fprintf(stderr, "%s\n", stretto_last_error());
  }

  stretto_generation_free(generation);
  stretto_engine_close(engine);
  return status == STRETTO_DONE ? 0 : 1;
}
