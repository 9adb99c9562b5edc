package stages

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/internal/clock"
	"github.com/penstock-go/penstock/internal/observe"
)

const (
	pingEvery = 200 * time.Millisecond // but only as often as the heartbeat looks
	// pingRun is how many pings follow one another: the first wakes both ends, and so is slow.
	pingRun      = 3
	firstPingRun = 16
)

// A producerClock is what a consumer knows of its producer's clock.
type producerClock struct {
	shared    bool // they are on one host
	estimate  atomic.Pointer[clock.Estimate]
	estimator clock.Estimator // only for a link's Message
	left      atomic.Int32    // pings of this run
	pinged    time.Duration   // only for the subscription's goroutine
}

// skew leads from this host's clock to the producer's.
func (p *producerClock) skew(now int64) clock.Skew {
	if p.shared {
		return clock.Skew{}
	}
	return p.estimate.Load().Skew(now)
}

func (c *channel) ping() {
	c.receiver.Send(clock.Ping(make([]byte, 0, clock.MessageSize), observe.Now()))
}

// keepClock starts a run of pings, if one is due.
func (c *channel) keepClock() {
	if now := c.now(); !c.clock.shared && now-c.clock.pinged >= pingEvery {
		c.clock.pinged = now
		c.clock.left.Store(pingRun)
		c.ping()
	}
}

// learnClock gets an estimate before the first frame, unless that takes more than a second.
func (c *channel) learnClock(ctx context.Context) {
	const step, again, enough = time.Millisecond, 25, 25
	if c.clock.shared || c.clock.estimate.Load() != nil {
		return
	}
	c.clock.left.Store(firstPingRun)
	for i, began := 0, time.Now(); ctx.Err() == nil && time.Since(began) < time.Second; i++ {
		if c.clock.estimate.Load() == nil && i%again == 0 {
			c.ping() // the producer's end of the link may not have been listening yet
		} else if c.clock.estimate.Load() != nil && (i >= enough || c.clock.left.Load() <= 0) {
			return
		}
		time.Sleep(step)
	}
}

// takePong reports whether a message from the producer was the answer to a ping.
func (c *channel) takePong(message []byte) bool {
	left, stamp, ok := clock.ParsePong(message)
	if !ok {
		return false
	}
	back := observe.Now()
	if e := c.clock.estimator.Add(left, stamp, back); e != nil {
		c.clock.estimate.Store(e)
	}
	if c.clock.left.Add(-1) > 0 {
		c.ping()
	}
	return true
}

// answerPing reports whether a message from the consumer was a ping.
func (c *connection) answerPing(message []byte) bool {
	if !clock.IsPing(message) {
		return false
	}
	c.sender.Send(clock.Pong(make([]byte, 0, clock.MessageSize), message, observe.Now()))
	return true
}
