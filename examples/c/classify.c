/* Prints the probability of each class for six tokens, each from 0 to 7. */
#include <stdio.h>
#include <stdlib.h>

#include "classifier.h"

int main(int argc, char **argv) {
  int64_t tokens[CLASSIFIER_IN_TOKENS_LENGTH] = {3, 1, 4, 1, 5, 7};
  float probabilities[CLASSIFIER_OUT_PROBABILITIES_LENGTH];
  for (int n = 1; n < argc && n <= CLASSIFIER_IN_TOKENS_LENGTH; n++) tokens[n - 1] = atoll(argv[n]);

  classifier_context *context;
  classifier_status status = classifier_create(&context, 0);
  if (status == CLASSIFIER_OK) status = classifier_run(context, tokens, probabilities);
  if (status != CLASSIFIER_OK)
    fprintf(stderr, "%s\n", classifier_message(context));
  else
    for (int n = 0; n < CLASSIFIER_OUT_PROBABILITIES_LENGTH; n++)
      printf("%.9g\n", probabilities[n]);
  classifier_destroy(context);
  return status != CLASSIFIER_OK;
}
