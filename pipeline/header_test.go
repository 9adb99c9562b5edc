package pipeline

import (
	"testing"
	"unsafe"
)

func TestAHeaderFillsWholeCacheLines(t *testing.T) {
	if cold, size := unsafe.Offsetof(header{}.claimed), unsafe.Sizeof(header{}); cold != 128 || size != 192 {
		t.Errorf("the fields that a plain frame does not use start at %d of %d bytes: adjust the padding", cold, size)
	}
	if size := unsafe.Sizeof(Frame{}); size > 32 {
		t.Errorf("a Frame of %d bytes is not kept in registers", size)
	}
}
