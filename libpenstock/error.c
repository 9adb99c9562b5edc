//go:build cgo

// Go has no storage that belongs to a thread, but it runs an exported function on its caller's.
// _Thread_local will not do: Go needs static TLS, of which dlopen has very little to give.

#include <pthread.h>
#include <stdlib.h>

#include "penstock.h"

static pthread_key_t last;

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&last, free); }

// set_error takes over text, which is from malloc.
__attribute__((visibility("hidden"))) void set_error(char *text) {
  char *old = pthread_getspecific(last);
  free(pthread_setspecific(last, text) ? text : old);
}

const char *penstock_error(void) {
  const char *text = pthread_getspecific(last);
  return text ? text : "";
}
