/* The kernel of nms.py, in C. */
#include "kpad_operator.h"

static float smaller(float a, float b) { return a < b ? a : b; }
static float larger(float a, float b) { return a > b ? a : b; }
static float low(const float *box, int axis) { return smaller(box[axis], box[axis + 2]); }
static float high(const float *box, int axis) { return larger(box[axis], box[axis + 2]); }

static float area(const float *box) {
  return (high(box, 0) - low(box, 0)) * (high(box, 1) - low(box, 1));
}

static float shared(const float *a, const float *b, int axis) {
  return larger(smaller(high(a, axis), high(b, axis)) - larger(low(a, axis), low(b, axis)), 0);
}

static float overlap_of(const float *a, const float *b) {
  float common = shared(a, b, 0) * shared(a, b, 1);
  return common / (area(a) + area(b) - common);
}

kpad_kernel suppress;

void suppress(const kpad_tensor *tensors, const double *attributes) {
  const float(*boxes)[4] = tensors[0].data;
  const float *scores = tensors[1].data;
  int64_t *kept = tensors[2].data, *count = tensors[3].data;
  int64_t end = tensors[1].shape[0];

  for (int64_t i = 0; i < end; i++) kept[i] = i;
  for (int64_t first = 0; first < end; first++) {
    int64_t best = first, survivors = first + 1;
    for (int64_t i = first; i < end; i++)
      if (scores[kept[i]] > scores[kept[best]]) best = i;
    int64_t winner = kept[best];
    for (int64_t i = best; i > first; i--) kept[i] = kept[i - 1];
    kept[first] = winner;
    for (int64_t i = first + 1; i < end; i++)
      if (!(overlap_of(boxes[winner], boxes[kept[i]]) > (float)attributes[0]))
        kept[survivors++] = kept[i];
    end = survivors;
  }
  *count = end;
}
