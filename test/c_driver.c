/* driver THREADS OFFSET: calls a model on the files input0, input1, ... and writes output0, ...
   A missing input is passed as NULL. Each tensor starts OFFSET bytes after an aligned address.
   The exit status is the model's. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { GUARD = 0xA5, OVERRUN = 99 };

static FILE *open_numbered(const char *stem, size_t number, const char *mode) {
  char path[32];
  snprintf(path, sizeof path, "%s%zu", stem, number);
  return fopen(path, mode);
}

static unsigned char *allocate(size_t bytes, int offset) {
  size_t size = bytes / 64 * 64 + 192;
  return (unsigned char *)memset(aligned_alloc(64, size), GUARD, size) + offset;
}

int main(int argc, char **argv) {
  void *tensors[256];
  size_t inputs = 0;
  int offset = atoi(argv[argc - 1]);
  for (; model_inputs[inputs].name; inputs++) {
    size_t bytes = model_inputs[inputs].bytes;
    FILE *file = open_numbered("input", inputs, "rb");
    tensors[inputs] = file ? allocate(bytes, offset) : NULL;
    if (file && fread(tensors[inputs], 1, bytes, file) != bytes) abort();
  }
  for (size_t n = 0; model_outputs[n].name; n++)
    tensors[inputs + n] = allocate(model_outputs[n].bytes, offset);

  model_context *context;
  model_status status = model_create(&context, atoi(argv[1]));
  /* The second call meets what the first left in the context. */
  for (int call = 0; call < 2 && status == MODEL_OK; call++) status = model_run(CALL_ARGUMENTS);
  fputs(model_message(context), stderr);
  model_destroy(context);

  for (size_t n = 0; model_outputs[n].name; n++) {
    unsigned char *data = tensors[inputs + n];
    if (data[model_outputs[n].bytes] != GUARD) return OVERRUN;
    fwrite(data, 1, model_outputs[n].bytes, open_numbered("output", n, "wb"));
  }
  return status;
}
