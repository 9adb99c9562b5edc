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
	"github.com/penstock-go/penstock/internal/link/gpudirect"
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
	var failures errorList
	var badPorts []string // local ports that fail with every address
	for _, route := range routes {
		if slices.Contains(badPorts, route.local.Name) {
			continue
		}
		r, path, err := d.dialRoute(ctx, route)
		if err == nil {
			// The caller logs a returned error. As there is none, report the failed routes here.
			for _, err := range failures {
				o.OnFallback(err.Error())
			}
			return r, path, nil
		}
		if ctx.Err() != nil {
			return nil, link.Path{}, context.Cause(ctx)
		}
		if errors.As(err, new(localError)) {
			badPorts = append(badPorts, route.local.Name)
		}
		failures = append(failures, fmt.Errorf("from %v: %w", route, err))
	}
	return nil, link.Path{}, failures
}

// A localError means that the local port cannot use the ring, whatever the route.
type localError struct{ error }

func (e localError) Unwrap() error { return e.error }

// An end says which side caused a probe to fail.
type end int

const (
	neither end = iota
	producerEnd
	consumerEnd
)

// dialRoute joins over one route until a probe succeeds. Each retry rules out a direct mode at one end, so the loop terminates.
func (d dialer) dialRoute(ctx context.Context, route route) (*receiver, link.Path, error) {
	var ours, theirs []string // the modes that have failed a probe, at each end
	for {
		r := &receiver{ring: d.ring}
		if err := r.open(route, d.options, ours, d.zeroCopy); err != nil {
			return nil, link.Path{}, localError{errors.Join(err, r.Close())}
		}
		answer, err := d.sendJoin(ctx, r, route, theirs)
		atFault := neither
		if err == nil {
			if atFault, err = r.probe(ctx, answer.Nonce); err == nil {
				return r, describePath(route, r, answer), nil
			}
		}
		if closeErr := r.Close(); closeErr != nil {
			return nil, link.Path{}, errors.Join(err, closeErr)
		}
		switch {
		case atFault == consumerEnd && gpudirect.IsDirect(r.mode):
			ours = append(ours, r.mode) // modeSelector reports the reason on the next try
		case atFault == producerEnd && gpudirect.IsDirect(answer.Mode):
			theirs = append(theirs, answer.Mode)
			reason := gpudirect.Obstacles{gpudirect.ProbeFailed(route.remote.Name, "its GPU", gpudirect.ErrProbe.Error())}
			d.options.OnFallback(fmt.Sprintf("no %s at the producer: %v", answer.Mode, reason))
		default:
			return nil, link.Path{}, err
		}
	}
}

// sendJoin sends the join request, and connects to the endpoints in the producer's reply.
func (d dialer) sendJoin(ctx context.Context, r *receiver, route route, avoid []string) (answer reply, err error) {
	err = d.join(ctx, request{
		Port: route.remote.Name, GID: route.remoteGID, endpoints: r.endpoints(), Mode: r.mode,
		Ring: r.target.Remote(), Records: r.records.Remote(), Chunk: r.log.chunk, Avoid: avoid, ZeroCopy: d.zeroCopy,
	}, &answer)
	if err != nil {
		// The producer's error arrives as text, so errors.Is cannot find ErrNotZeroCopy in it.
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

// probe sends packetHello, and checks the two probe writes with which the producer answers.
func (r *receiver) probe(ctx context.Context, nonce []byte) (atFault end, err error) {
	ctx, cancel := context.WithTimeout(ctx, link.SetupTimeout)
	defer cancel()
	// Clear the probe area first, because an earlier probe may have left the same bytes there.
	got := gpu.WrapBytes(make([]byte, link.ProbeSize)).Span()
	if err := errors.Join(gpu.Copy(r.ring.Probe(), got), r.data.Expect(1)); err != nil {
		return neither, err
	}
	r.send(packetHello, nil)
	result, err := r.await(ctx, packetProbed, "the producer's probe")
	if err != nil {
		return neither, err
	}
	if len(result) < 2 {
		return neither, malformed("its probe result has only %d bytes", len(result))
	}

	want, completed, status := probeBytes(nonce), result[0], rdma.Status(result[1])
	switch {
	case completed == 0 && status == rdma.RetryExceeded:
		return neither, fmt.Errorf("small packets get through, but a probe write of %d bytes does not; set the same MTU on both ports and on the switches", link.ProbeSize)
	case completed == 0:
		return producerEnd, fmt.Errorf("the producer's probe write failed: %w", status)
	case !bytes.HasPrefix(r.records.Bytes(), want):
		return producerEnd, errors.New("the producer's probe write completed, but with the wrong bytes")
	case completed == 1:
		return consumerEnd, fmt.Errorf("the probe write to the ring failed: %w", status)
	}
	if _, err := r.data.Wait(ctx, make([]rdma.Completion, 1)); err != nil {
		return consumerEnd, fmt.Errorf("the probe write to the ring raised no completion: %w", err)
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

func describePath(route route, r *receiver, answer reply) link.Path {
	why := fmt.Sprintf("%v to %v, GID %d: %s", route.remote, route.local, route.localGID.Index, route.localGID.Why())
	if answer.Mode == link.Staged {
		why += ". The producer is staged: " + answer.Why
	}
	if r.mode == link.Staged {
		why += ". The consumer is staged: " + r.why
	}
	return link.Path{Link: link.RDMA, Producer: answer.Mode, Consumer: r.mode, ProducerNIC: route.remote.Name, ConsumerNIC: route.local.Name, Why: why}
}
