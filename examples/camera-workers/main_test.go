package main

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestTwoWorkersShareEveryFrame(t *testing.T) {
	s, err := server.NewServer(&server.Options{Host: "127.0.0.1", Port: server.RANDOM_PORT, NoSigs: true, NoLog: true})
	testenv.NoError(t, err)
	s.Start()
	defer s.Shutdown()
	if !s.ReadyForConnections(time.Minute) {
		t.Fatal("the NATS server did not start")
	}
	nc, err := nats.Connect(s.ClientURL(), nats.Timeout(time.Minute))
	testenv.NoError(t, err)
	defer nc.Close()

	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	var wg sync.WaitGroup
	var got [2]int64
	for i := range got {
		wg.Go(func() {
			var err error
			if got[i], err = worker(ctx, nc, 0); err != nil {
				t.Error(err)
			}
		})
	}
	if err := cameras(ctx, nc, len(got), 12); err != nil {
		t.Error(err)
		cancel()
	}
	wg.Wait()
	if got[0]+got[1] != 12*int64(len(streams)) {
		t.Errorf("the workers got %v frames", got)
	}
}
