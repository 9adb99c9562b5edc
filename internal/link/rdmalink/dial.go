package rdmalink

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

// maxRoutes limits how many routes may lead nowhere before the fallback to tcp. Each takes two to four seconds to fail.
const maxRoutes = 8

// errNoTime ends a dial whose time has gone on routes that lead nowhere. The context's own error would tell the caller that
// a host was slow, and it would dial again instead of falling back.
var errNoTime = errors.New("there was no time to try more routes; if one works, name its NIC with --device")

// A dialer tries the best route that is left. Each failure rules out a mode, a port or a route, so it comes to an end.
type dialer struct {
	join     link.Join
	ring     link.Ring
	options  link.Options
	zeroCopy bool // either end requires it
	selector *gpudirect.Selector

	// See spread.go.
	offer     offer
	portsDown bool
	skipped   bool   // a route was passed over, as another stream had found it dead
	unclaim   func() // the load on the local port of the route that is being tried

	local, remote []offeredPort       // what is left at each end, best first
	avoid         map[string][]string // by the producer's port: its modes that have failed a probe
	dead          []string            // the routes that lead nowhere
}

func dial(ctx context.Context, text json.RawMessage, join link.Join, ring link.Ring, o link.Options) (link.Receiver, link.Path, error) {
	offer, err := parseOffer(text)
	if err != nil {
		return nil, link.Path{}, err
	}
	if len(offer.Ports) == 0 {
		return nil, link.Path{}, link.Outage{Err: fmt.Errorf("at the producer: %s", offer.Unusable)}
	}
	selector, err := gpudirect.NewSelector(system(), ring.Buffer.Memory(), o)
	if err != nil {
		return nil, link.Path{}, err
	}
	d := &dialer{
		join: join, ring: ring, options: o, zeroCopy: o.RequireZeroCopy || offer.ZeroCopy, selector: selector,
		local: portsOf(selector.Choices), remote: offer.Ports, avoid: map[string][]string{}, offer: offer, unclaim: func() {},
	}
	defer func() { d.unclaim() }()
	d.portsDown = d.lacksPorts()
	d.skipFailedModes()
	route, ok := d.next()
	if !ok && o.Rejoin.Open.Link == link.RDMA && o.Rejoin.Trial {
		return nil, link.Path{}, d.failure(errNoBetterRoute)
	} else if !ok {
		return nil, link.Path{}, d.failure(fmt.Errorf("this host's RDMA addresses (%s) and the producer's (%s) include no two of the same kind", addresses(d.local), addresses(d.remote)))
	}
	var failures gpudirect.Failures
	// Once a trial has ruled out a mode that the stream is using, it could only fall back to something worse.
	for inUse := d.modesInUse(); ok && d.modesInUse() == inUse; route, ok = d.next() {
		start, dead := time.Now(), len(d.dead)
		r, path, err := d.try(ctx, route)
		switch {
		case err == nil:
			reportFallbacks(o, failures)
			d.shareDead(route)
			path.Detour, r.peerPort = d.isDetour(route), route.remote.Name
			r.unclaim, d.unclaim = d.unclaim, func() {}
			return r, path, nil
		case ctx.Err() != nil && dead > 0:
			return nil, link.Path{}, d.failure(append(failures, errNoTime))
		case ctx.Err() != nil:
			return nil, link.Path{}, context.Cause(ctx)
		case errors.As(err, new(link.AllocError)):
			return nil, link.Path{}, err
		case errors.As(err, new(gpudirect.ModeError)):
			failures = append(failures, err)
		default:
			failures = append(failures, fmt.Errorf("from %v: %w", route, err))
		}
		if deadline, ok := ctx.Deadline(); ok && len(d.dead) > dead && time.Until(deadline) < time.Since(start) {
			return nil, link.Path{}, d.failure(append(failures, errNoTime))
		}
	}
	return nil, link.Path{}, d.failure(failures)
}

// reportFallbacks reports the failures that came before a success, unless they have been reported.
func reportFallbacks(o link.Options, failures []error) {
	for _, err := range failures {
		if !errors.As(err, new(gpudirect.ModeError)) {
			o.OnFallback(err.Error())
		}
	}
}

// next returns the best route that is left.
func (d *dialer) next() (route, bool) {
	left := slices.DeleteFunc(routes(d.local, d.remote), func(r route) bool { return slices.Contains(d.dead, r.id()) })
	if len(left) == 0 || len(d.dead) >= maxRoutes {
		return route{}, false
	}
	return d.choose(left)
}

// An end says which side caused a probe to fail.
type end int

const (
	neither end = iota
	producerEnd
	consumerEnd
)

// try joins over a route, and probes it. If that fails, it rules out whatever is at fault.
func (d *dialer) try(ctx context.Context, route route) (*receiver, link.Path, error) {
	local, remote := route.local.Name, route.remote.Name
	r := &receiver{ring: d.ring}
	if err := r.open(route, d.selector, d.options, d.zeroCopy); err != nil {
		mode := "" // the port itself is at fault
		if errors.As(err, new(gpudirect.ModeError)) {
			mode = r.mode
		}
		d.local = ruleOut(d.local, local, mode)
		return nil, link.Path{}, errors.Join(err, r.Close())
	}
	answer, err := d.sendJoin(ctx, r, route)
	atFault := neither
	if err == nil {
		if atFault, err = r.probe(ctx, answer.Nonce); err == nil {
			return r, d.describePath(route, answer), nil
		}
	}
	closeErr := r.Close()
	switch {
	case closeErr != nil: // the NIC may still hold the ring
		d.local = nil
	case atFault == consumerEnd && gpudirect.IsDirect(r.mode):
		d.local, err = ruleOut(d.local, local, r.mode), d.selector.Failed(local, r.mode, fmt.Errorf("%w: %w", gpudirect.ErrProbe, err))
	case atFault == producerEnd && gpudirect.IsDirect(answer.Mode):
		d.remote, d.avoid[remote] = ruleOut(d.remote, remote, answer.Mode), append(d.avoid[remote], answer.Mode)
		cause := fmt.Errorf("%w: %w", gpudirect.ErrProbe, err)
		reason := gpudirect.Obstacles{gpudirect.ProbeFailed(remote, "its GPU", cause.Error())}
		err = gpudirect.ModeError{Reason: fmt.Sprintf("no %s at the producer: %v", answer.Mode, reason), Cause: cause}
		d.options.OnFallback(err.Error())
	case errors.Is(err, errUnusable) || errors.Is(err, link.ErrNotZeroCopy):
		d.remote = ruleOut(d.remote, remote, route.remote.mode())
	default:
		d.dead = append(d.dead, route.id())
	}
	return nil, link.Path{}, errors.Join(err, closeErr)
}

// sendJoin sends the join request, and connects to the endpoints in the producer's reply.
func (d *dialer) sendJoin(ctx context.Context, r *receiver, route route) (answer reply, err error) {
	avoid := d.avoid[route.remote.Name]
	err = d.join(ctx, request{
		Port: route.remote.Name, GID: route.remoteGID, endpoints: r.endpoints(), Mode: r.mode, Ring: r.target.Remote(),
		Records: r.records.Remote(), Chunk: r.log.chunk, AtLeast: route.remote.mode(), Avoid: avoid, ZeroCopy: d.zeroCopy,
	}, &answer)
	if err != nil {
		// The producer's error arrives as text, so errors.Is cannot find these in it.
		for _, known := range []error{link.ErrNotZeroCopy, errUnusable} {
			if _, why, ok := strings.Cut(err.Error(), known.Error()+": "); ok {
				return answer, fmt.Errorf("%w: at the producer, %s", known, printable(why, maxWhy))
			}
		}
		return answer, err
	}
	if err := answer.check(); err != nil {
		return answer, err
	}
	if slices.Contains(avoid, answer.Mode) || d.zeroCopy && answer.Mode == link.Staged {
		return answer, malformed("it chose %s, which was ruled out", answer.Mode)
	}
	return answer, r.connect(ctx, r.port, answer.endpoints, r.collect)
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

func (d *dialer) describePath(route route, answer reply) link.Path {
	why := fmt.Sprintf("%v to %v, GID %d: %s", route.remote, route.local, route.localGID.Index, route.localGID.Why())
	if answer.Mode == link.Staged {
		why += ". The producer is staged: " + answer.Why
	}
	if route.local.mode() == link.Staged {
		why += ". The consumer is staged: " + d.selector.WhyStaged(route.local.Name)
	}
	return link.Path{Link: link.RDMA, Producer: answer.Mode, Consumer: route.local.mode(), ProducerNIC: route.remote.Name, ConsumerNIC: route.local.Name, Why: why}
}
