package sock

import (
	"errors"
	"syscall"
	"testing"
	"time"
)

func TestASocketThatGetsNothingThroughFails(t *testing.T) {
	defer func(d time.Duration) { stallLimit = d }(stallLimit)
	stallLimit = 300 * time.Millisecond
	producer, _ := connected(t, nil, func(string) {})
	err := producer.Sockets[1].SetDeadline(time.Now().Add(time.Minute))
	for chunk := make([]byte, 1<<20); err == nil; {
		_, err = producer.Sockets[1].Write(chunk)
	}
	if !errors.Is(err, syscall.ETIMEDOUT) {
		t.Errorf("got %v", err)
	}
}
