/* The interface of a custom operator's kernel in C. */
#ifndef KPAD_OPERATOR_H
#define KPAD_OPERATOR_H

#include <stdint.h>

typedef struct {
  void *data; /* row-major; a bool is one byte. Inputs must not be written. */
  int64_t rank;
  const int64_t *shape;
} kpad_tensor;

/* `tensors` holds the inputs, the outputs, and an int64 scalar for each size that depends on the
   data. `attributes` are in the order of their declaration. */
typedef void kpad_kernel(const kpad_tensor *tensors, const double *attributes);

#endif
