package flow

import (
	"bytes"
	"errors"
	"fmt"
	"testing"
	"time"
)

// recorder is a Host that notes what it is asked for. A frame's handle is its sequence number.
type recorder struct {
	released []int
	closing  []uint64
	statuses map[uint64][]byte // the last on each connection
	gone     []Account
}

func (r *recorder) Release(frame int)                  { r.released = append(r.released, frame) }
func (r *recorder) Wake(uint64)                        {}
func (r *recorder) Send(c uint64, status []byte)       { r.statuses[c] = bytes.Clone(status) }
func (r *recorder) Disconnect(c uint64)                { r.closing = append(r.closing, c) }
func (r *recorder) Schedule(time.Duration)             {}
func (r *recorder) CheckDrained()                      {}
func (r *recorder) Dropped(*Descriptor, uint64, Cause) {}
func (r *recorder) Gone(a Account)                     { r.gone = append(r.gone, a) }

// A stream is a producer and its consumers. The test delivers each message itself.
type stream struct {
	tb      testing.TB
	host    *recorder
	p       *Producer[int]
	ring    uint32
	slots   int
	now     time.Duration
	offered int
	numbers uint64 // the last one given to a connection
}

func newStream(tb testing.TB, slots int) *stream {
	host := &recorder{statuses: map[uint64][]byte{}}
	s := &stream{tb: tb, host: host, p: NewProducer[int](host, DefaultGrace)}
	s.newRing(slots)
	return s
}

func (s *stream) newRing(slots int) {
	s.ring, s.slots = s.p.NewRing(s.now, slots), slots
}

func (s *stream) must(err error) {
	if err != nil {
		s.tb.Helper()
		s.tb.Fatal(err)
	}
}

// want compares a value with how it should print.
func (s *stream) want(what string, got any, want string) {
	s.tb.Helper()
	if fmt.Sprint(got) != want {
		s.tb.Fatalf("%s: got %v, want %s", what, got, want)
	}
}

func (s *stream) refused(err, want error) {
	s.tb.Helper()
	if !errors.Is(err, want) {
		s.tb.Fatalf("got the error %v, want %v", err, want)
	}
}

func (s *stream) offer(n int) {
	for range n {
		s.p.Offer(s.offered, &Descriptor{Sequence: uint64(s.offered)}, Plain)
		s.offered++
	}
}

// wait lets time pass, in which only the given peers are heard from.
func (s *stream) wait(d time.Duration, alive ...*peer) {
	for end := s.now + d; s.now < end; {
		s.now = min(s.now+Heartbeat, end)
		for _, c := range alive {
			s.must(s.p.Message(s.now, c.connection, c.credit()))
		}
		s.p.Tick(s.now)
	}
}

// fence closes the links that the producer has asked to have closed.
func (s *stream) fence() {
	for _, connection := range s.host.closing {
		s.p.Fenced(connection)
	}
	s.host.closing = nil
}

type peer struct {
	*Consumer
	s       *stream
	request Request
	frames  []uint64 // all that have arrived
	held    []int    // slots
	unsent  int
}

func (s *stream) newPeer(policy Policy, group string, slots int) *peer {
	c := &peer{Consumer: NewConsumer(policy, group != ""), s: s}
	c.request = Request{Member: s.numbers + 1, Policy: policy, Group: group, Slots: slots}
	c.newRing()
	c.connect()
	return c
}

func (c *peer) newRing() {
	c.NewRing(c.request.Slots, c.s.slots)
	if c.request.Borrows {
		c.Borrow()
	}
	for slot := range c.request.Slots {
		c.Free(c.s.now, slot)
	}
}

func (s *stream) join(policy Policy, group string, slots int) *peer {
	s.tb.Helper()
	c := s.newPeer(policy, group, slots)
	s.must(c.admit())
	return c
}

func (c *peer) connect() {
	c.s.numbers++
	c.Connect(c.s.now, c.s.numbers, c.s.ring)
	c.request.Ring, c.request.Credit = c.s.ring, c.credit()
}

func (c *peer) admit() error {
	err := c.s.p.Admit(c.s.now, c.connection, c.request)
	c.request.Resume = c.request.Resume || err == nil
	return err
}

// cut breaks and fences the link, at both ends.
func (c *peer) cut() {
	c.s.p.Broken(c.connection)
	c.s.fence()
}

func (c *peer) rejoin() error {
	c.connect()
	return c.admit()
}

// credit returns a credit with all pending changes, without waiting for one to be due.
func (c *peer) credit() []byte {
	c.Grant(never-1, nil)
	message, _, _ := c.Credit(c.s.now)
	return bytes.Clone(message)
}

func (c *peer) confirm() {
	c.s.tb.Helper()
	_, err := c.s.p.Credit(c.s.now, c.credit())
	c.s.must(err)
}

// transfer has the link send all that it is given, of which only the first few arrive.
func (c *peer) transfer(arrive int) {
	n := 0
	c.s.p.Take(c.connection, MaxSlots, func(_, slot int, d *Descriptor) {
		if n++; n <= arrive {
			c.s.must(c.Arrived(c.s.now, slot, d))
			c.frames, c.held = append(c.frames, d.Sequence), append(c.held, slot)
		}
	})
	c.s.p.Sent(c.connection, n)
}

func (c *peer) receive() { c.transfer(MaxSlots) }

func (c *peer) release() {
	for _, slot := range c.held {
		c.Free(c.s.now, slot)
	}
	c.Summary.Released += uint64(len(c.held))
	c.held = nil
}

// consume receives, releases and confirms.
func (c *peer) consume() {
	c.receive()
	c.release()
	c.confirm()
}

// readStatus passes on the producer's newest status, and returns the ending.
func (c *peer) readStatus() Ending {
	c.s.p.Tick(c.s.now)
	c.s.must(c.Message(c.s.now, c.s.host.statuses[c.connection]))
	ending, _ := c.Ending()
	return ending
}

// account describes the producer's account of the peer, leaving out what is zero.
func (c *peer) account() string {
	a := c.s.p.members[c.request.Member].account()
	text := string(a.Outcome)
	add := func(name string, n uint64) {
		if n > 0 {
			text += fmt.Sprintf(" %s=%d", name, n)
		}
	}
	add("delivered", a.Delivered)
	add("under_way", a.UnderWay)
	add("unconfirmed", a.Unconfirmed)
	for cause, n := range a.Dropped {
		add(Cause(cause).String(), n)
	}
	return text
}
