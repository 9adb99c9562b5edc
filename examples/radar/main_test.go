package main

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages/radar"
)

func TestTheCoreFindsWhatTheEdgeSimulates(t *testing.T) {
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
	wg.Go(func() {
		if err := edge(ctx, nc, "", ""); err != nil {
			t.Error(err)
			cancel()
		}
	})
	var text strings.Builder
	if err := core(ctx, nc, &text); err != nil {
		t.Error(err)
		cancel()
	}
	wg.Wait()

	scene := radar.NewScene(radar.DefaultProfile())
	if n := strings.Count(text.String(), "\n"); n != 20*len(scene.Targets) {
		t.Errorf("%d detections:\n%s", n, &text)
	}
	for line := range strings.Lines(text.String()) {
		var frame uint64
		var distance, speed float64
		if _, err := fmt.Sscanf(line, "frame %d: %f m %f m/s", &frame, &distance, &speed); err != nil || !slices.ContainsFunc(scene.At(frame), func(t radar.Target) bool {
			return math.Abs(t.Range-distance) < scene.Profile.RangeResolution() && math.Abs(t.Speed-speed) < scene.Profile.SpeedResolution()
		}) {
			t.Errorf("no target is at %q (%v)", line, err)
		}
	}
}
