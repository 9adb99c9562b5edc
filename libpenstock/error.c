//go:build cgo

// Go has no storage that belongs to a thread, but it runs an exported function on its caller's.

#include <stdio.h>

#include "penstock.h"

static _Thread_local char last[4096];

__attribute__((visibility("hidden"))) void set_error(const char *text) { snprintf(last, sizeof last, "%s", text); }

const char *penstock_error(void) { return last; }
