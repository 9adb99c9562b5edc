// Package stream is both ends of a stream. It runs the state machines of package flow, and does the I/O that
// they ask for, on NATS and the links.
//
//	Producer                    the stage: formats and rings come and go under it
//	  producerSession           one epoch: flow.Producer, its lock and its timer
//	    sourceRing              one ring, with the listeners that read from it
//	    producerConn            one link to one consumer
//
//	Consumer                    the stage, and the counts over all its producers
//	  consumerSession           carries out the steps of flow.Session
//	    subscription            one identity at one producer: flow.Consumer and its lock
//	      receiveRing           one ring
//	      consumerConn          one link
//
// Locks are taken from the top of each list down. Package stages has the public fronts.
package stream

import (
	"errors"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/tcplink"
	"github.com/penstock-go/penstock/internal/stream/control"
)

// The errors that package stages documents.
var (
	ErrProducerLost  = flow.ErrProducerLost
	ErrNoPeer        = flow.ErrNoPeer
	ErrNoPath        = flow.ErrNoPath
	ErrFramesMissing = errors.New("frames are missing")
)

// Config holds the settings of either end. The options in package stages say what each means.
type Config struct {
	Link    string // empty for any
	Options link.Options
	Timeout time.Duration

	// A producer's.
	WaitFor        *int
	PauseWhenAlone bool
	Grace          *time.Duration

	// A consumer's.
	Memory  func() (gpu.Memory, error)
	Slots   int
	Policy  flow.Policy
	Group   string
	Follow  bool
	KeepAll bool
	Limit   uint64
	// Preview makes a consumer that only samples the stream, to show it. The producer does not wait for it,
	// and leaves it out of its reports and traces. It answers no query.
	Preview bool
}

func (c *Config) grace() time.Duration {
	if c.Grace == nil {
		return flow.DefaultGrace
	}
	return *c.Grace
}

func (c *Config) check(stream control.Stream) error {
	if stream.Conn == nil {
		return errors.New("the NATS connection is nil")
	}
	err := control.CheckName("stream", stream.Name)
	switch {
	case err != nil:
		return err
	case c.Link != "" && c.Link != link.Local && c.Link != link.RDMA && c.Link != link.TCP:
		return fmt.Errorf("there is no link %q: choose local, rdma or tcp", c.Link)
	case c.Options.Plaintext && c.Options.RequireEncrypted:
		return errors.New("plaintext cannot go with a requirement of encryption: leave one out")
	case c.Options.Connections < 0 || c.Options.Connections > tcplink.MaxConnections:
		return fmt.Errorf("%d tcp connections: the number must be from 1 to %d", c.Options.Connections, tcplink.MaxConnections)
	case c.WaitFor != nil && (*c.WaitFor < 0 || *c.WaitFor > flow.MaxMembers):
		return fmt.Errorf("cannot wait for %d consumers: a stream has at most %d", *c.WaitFor, flow.MaxMembers)
	case c.grace() < control.MinGrace || c.grace() > control.MaxGrace:
		return fmt.Errorf("a grace period of %v: it must be from %v to %v", c.grace(), control.MinGrace, control.MaxGrace)
	case c.Group != "":
		return control.CheckName("group", c.Group)
	}
	return nil
}

const never = time.Duration(1 << 62)

// signal wakes the one reader of a channel of capacity 1.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
