//go:build cgo

// The last error is kept per thread, in C: Go has no thread-local storage, but it runs an exported function on
// the caller's thread. _Thread_local would add to the library's static TLS, and dlopen has very little room for that.

#include <pthread.h>
#include <stdlib.h>

#include "penstock.h"

static pthread_key_t last;

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&last, free); }

// set_error takes ownership of text, which must come from malloc.
__attribute__((visibility("hidden"))) void set_error(char *text) {
  char *old = pthread_getspecific(last);
  free(pthread_setspecific(last, text) ? text : old);
}

const char *penstock_error(void) {
  const char *text = pthread_getspecific(last);
  return text ? text : "";
}
