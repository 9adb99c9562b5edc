package stream

import (
	"context"
	"hash/crc32"
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/observe/clock"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/pipeline/tracing"
)

const (
	pingEvery = 200 * time.Millisecond // checked by creditLoop, so no more often than the heartbeat
	// pingBurst is how many pings are sent in a row. The first is slow, because it has to wake both ends.
	pingBurst      = 3
	firstPingBurst = 16
)

// A producerClock is what a consumer knows of its producer's clock.
type producerClock struct {
	shared    bool // they are on one host
	host      uint32
	estimate  atomic.Pointer[clock.Estimate]
	estimator clock.Estimator // only for a link's Message
	left      atomic.Int32    // pings left in this burst
	pinged    time.Duration   // only for the connection's creditLoop
}

// skew converts this host's clock to the producer's.
func (p *producerClock) skew(now int64) clock.Skew {
	if p.shared {
		return clock.Skew{}
	}
	skew := p.estimate.Load().Skew(now)
	skew.Host = p.host
	return skew
}

// hostID is the [clock.Skew.Host] of a process's kernel.
func hostID(kernel string) uint32 { return max(crc32.ChecksumIEEE([]byte(kernel)), 1) }

func ping(conn link.Conn) { conn.Send(clock.Ping(tracing.Now())) }

// refresh starts a burst of pings, if one is due.
func (p *producerClock) refresh(conn link.Conn, now time.Duration) {
	if !p.shared && now-p.pinged >= pingEvery {
		p.pinged = now
		p.left.Store(pingBurst)
		ping(conn)
	}
}

// calibrate gets a first estimate before any frame arrives. It gives up after a second.
func (p *producerClock) calibrate(ctx context.Context, conn link.Conn) {
	const step, again, enough = time.Millisecond, 25, 25
	if p.shared || p.estimate.Load() != nil {
		return
	}
	p.left.Store(firstPingBurst)
	for i, began := 0, time.Now(); ctx.Err() == nil && time.Since(began) < time.Second; i++ {
		if p.estimate.Load() == nil && i%again == 0 {
			ping(conn)
		} else if p.estimate.Load() != nil && (i >= enough || p.left.Load() <= 0) {
			return
		}
		time.Sleep(step)
	}
}

// takePong reports whether a message from the producer was the answer to a ping.
func (p *producerClock) takePong(conn link.Conn, message []byte) bool {
	left, stamp, ok := clock.ParsePong(message)
	if !ok {
		return false
	}
	back := tracing.Now()
	if e := p.estimator.Add(left, stamp, back); e != nil {
		p.estimate.Store(e)
	}
	if p.left.Add(-1) > 0 {
		ping(conn)
	}
	return true
}

// status returns nil while the skew has no bound.
func (p *producerClock) status(now int64) *status.Clock {
	skew := p.skew(now)
	if skew.Error == clock.Unknown {
		return nil
	}
	c := &status.Clock{Offset: micros(time.Duration(skew.Offset)), Error: micros(time.Duration(skew.Error))}
	if e := p.estimate.Load(); e != nil {
		c.Drift = e.Drift * 1e6
	}
	return c
}
