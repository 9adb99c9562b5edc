package rdmalink

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/rdma"
)

type dialer struct {
	join     link.Join
	ring     link.Ring
	options  link.Options
	zeroCopy bool // either end requires it
}

func dial(ctx context.Context, text json.RawMessage, join link.Join, ring link.Ring, o link.Options) (link.Receiver, link.Path, error) {
	offer, err := parseOffer(text)
	if err != nil {
		return nil, link.Path{}, err
	}
	ports, err := localPorts(ring.Buffer.Memory(), o)
	if err != nil {
		return nil, link.Path{}, err
	}
	routes, err := routes(ports, offer.Ports)
	if err != nil {
		return nil, link.Path{}, err
	}
	d := dialer{join, ring, o, o.RequireZeroCopy || offer.ZeroCopy}
	var failures failures
	var hopeless []string // local ports that fail whatever the address
	for _, route := range routes {
		if slices.Contains(hopeless, route.local.Name) {
			continue
		}
		r, path, err := d.follow(ctx, route)
		if err == nil {
			// Until now these were the error, which is the caller's to log.
			for _, err := range failures {
				o.OnFallback(err.Error())
			}
			return r, path, nil
		}
		if ctx.Err() != nil {
			return nil, link.Path{}, context.Cause(ctx)
		}
		if errors.As(err, new(localError)) {
			hopeless = append(hopeless, route.local.Name)
		}
		failures = append(failures, fmt.Errorf("from %v: %w", route, err))
	}
	return nil, link.Path{}, failures
}

// A localError is a failure of this end's port with this ring.
type localError struct{ error }

func (e localError) Unwrap() error { return e.error }

// An end is one to blame for a probe.
type end int

const (
	neither end = iota
	producerEnd
	consumerEnd
)

// follow joins by one route until a probe succeeds. Each round rules out one of the four direct modes, or is the last.
func (d dialer) follow(ctx context.Context, route route) (*receiver, link.Path, error) {
	var ours, theirs []string // the modes to avoid
	for {
		r := &receiver{ring: d.ring}
		if err := r.open(route, d.options, ours, d.zeroCopy); err != nil {
			return nil, link.Path{}, localError{errors.Join(err, r.Close())}
		}
		answer, err := d.ask(ctx, r, route, theirs)
		atFault := neither
		if err == nil {
			if atFault, err = r.probe(ctx, answer.Nonce); err == nil {
				return r, describe(route, r, answer), nil
			}
		}
		if stuck := r.Close(); stuck != nil {
			return nil, link.Path{}, errors.Join(err, stuck)
		}
		switch {
		case atFault == consumerEnd && isDirect(r.mode):
			ours = append(ours, r.mode) // the ladder gives the reason
		case atFault == producerEnd && isDirect(answer.Mode):
			theirs = append(theirs, answer.Mode)
			d.options.OnFallback(fmt.Sprintf("no %s at the producer: %s", answer.Mode, probeFailed(route.remote.Name, "its GPU")))
		default:
			return nil, link.Path{}, err
		}
	}
}

// ask joins, and connects to the producer's answer.
func (d dialer) ask(ctx context.Context, r *receiver, route route, avoid []string) (answer reply, err error) {
	err = d.join(ctx, request{
		Port: route.remote.Name, GID: route.remoteGID, endpoints: r.endpoints(), Mode: r.mode,
		Ring: r.target.Remote(), Descriptors: r.table.Remote(), Chunk: r.log.chunk, Avoid: avoid, ZeroCopy: d.zeroCopy,
	}, &answer)
	if err != nil {
		// Only the text of the producer's error comes across.
		if _, why, ok := strings.Cut(err.Error(), link.ErrNotZeroCopy.Error()+": "); ok {
			return answer, fmt.Errorf("%w: at the producer, %s", link.ErrNotZeroCopy, printable(why, maxWhy))
		}
		return answer, err
	}
	if err := answer.check(); err != nil {
		return answer, err
	}
	if slices.Contains(avoid, answer.Mode) || d.zeroCopy && answer.Mode == link.Staged {
		return answer, malformed("it chose %s, which was ruled out", answer.Mode)
	}
	return answer, r.connect(answer.endpoints, r.collect)
}

// probe says hello, and checks the two writes that the producer answers with.
func (r *receiver) probe(ctx context.Context, nonce []byte) (atFault end, err error) {
	ctx, cancel := context.WithTimeout(ctx, link.SetupTimeout)
	defer cancel()
	// An earlier probe may have left the same bytes.
	got := gpu.WrapBytes(make([]byte, link.ProbeSize)).Span()
	if err := errors.Join(gpu.Copy(r.ring.Probe(), got), r.data.Expect(1)); err != nil {
		return neither, err
	}
	r.send(packetHello, nil)
	verdict, err := r.await(ctx, packetProbed, "the producer's probe")
	if err != nil {
		return neither, err
	}
	if len(verdict) < 2 {
		return neither, malformed("a verdict of %d bytes on the probe", len(verdict))
	}

	want, completed, status := probeBytes(nonce), verdict[0], rdma.Status(verdict[1])
	switch {
	case completed == 0 && status == rdma.RetryExceeded:
		return neither, fmt.Errorf("small packets pass, but a probe write of %d bytes does not; make the MTU the same on both ports and the switches", link.ProbeSize)
	case completed == 0:
		return producerEnd, fmt.Errorf("the producer's probe write failed: %w", status)
	case !bytes.HasPrefix(r.table.Bytes(), want):
		return producerEnd, errors.New("the producer's probe write completed, but with the wrong bytes")
	case completed == 1:
		return consumerEnd, fmt.Errorf("the probe write to the ring failed: %w", status)
	}
	if _, err := r.data.Wait(ctx, make([]rdma.Completion, 1)); err != nil {
		return consumerEnd, fmt.Errorf("the probe write to the ring was not notified: %w", err)
	}
	layout := r.ring.Layout
	if err := errors.Join(r.copyIn(link.ProbeOffset(layout), link.RingBytes(layout)), r.makeVisible(), gpu.Copy(got, r.ring.Probe())); err != nil {
		return neither, err
	}
	if !bytes.Equal(got.Bytes(), want) {
		return consumerEnd, errors.New("the probe write completed, but its bytes are not in the ring")
	}
	return neither, nil
}

func describe(route route, r *receiver, answer reply) link.Path {
	why := fmt.Sprintf("%v to %v, GID %d: %s", route.remote, route.local, route.localGID.Index, route.localGID.Why())
	if answer.Mode == link.Staged {
		why += ". The producer stages: " + answer.Why
	}
	if r.mode == link.Staged {
		why += ". The consumer stages: " + r.why
	}
	return link.Path{Link: link.RDMA, Producer: answer.Mode, Consumer: r.mode, ProducerCard: route.remote.Name, ConsumerCard: route.local.Name, Why: why}
}
