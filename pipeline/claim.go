package pipeline

import (
	"context"
	"errors"
	"time"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/pipeline/tracing"
)

// Claim waits for a free slot. Send or discard the draft, or the slot and its ring are never freed.
// Given a handler's context, the draft inherits from the frame being handled: see [Draft.Inherit].
func (o *Output) Claim(ctx context.Context) (Draft, error) {
	if o.claimsFreely && !o.closed.Load() && ctx.Err() == nil { // as most do
		ring := o.ring()
		if claim, ok := ring.TryClaim(); ok {
			return o.draft(ctx, ring, claim), nil
		}
	}
	if o.passthrough {
		return Draft{}, errors.New("a passthrough has no slots to claim: use Forward")
	}
	if err := ctx.Err(); err != nil {
		return Draft{}, err
	}
	if o.closed.Load() { // its ring may live on, in the next output
		return Draft{}, errOutputClosed
	}
	if o.port.pacer != nil {
		return o.claimPaced(ctx)
	}
	return o.claim(ctx)
}

func (o *Output) claimPaced(ctx context.Context) (Draft, error) {
	due, err := o.port.pacer.Wait(ctx)
	if err != nil {
		return Draft{}, err
	}
	d, err := o.claim(ctx)
	if err == nil && !due.IsZero() && d.header().set&hasCaptured == 0 { // unless it has inherited its times
		d.SetCaptured(due)
		d.header().ingested = due.UnixNano() // kept even if the source then sets a recording's capture time
	}
	return d, err
}

func (o *Output) claim(ctx context.Context) (Draft, error) {
	admitted := o.admitted()
	if admitted {
		if d, ok := o.tryClaim(ctx); ok {
			return d, nil
		}
	}
	if o.neverWaits {
		return o.claimScratch(ctx)
	}
	return o.claimBlocked(ctx, admitted)
}

// claimBlocked waits for a slot. The wait counts as the stage's blocked time, and not as its work.
func (o *Output) claimBlocked(ctx context.Context, admitted bool) (Draft, error) {
	e := o.env
	e.checkMayWait(ctx, "a slot")
	start, timer := time.Now(), &e.stage.timer
	timer.waiting.Add(1)
	var d Draft
	var err error
	if !admitted {
		err = e.worker.pool.awaitAdmission(ctx, e, o.port)
	}
	if err == nil {
		d, err = o.awaitSlot(ctx)
	}
	timer.waiting.Add(-1)
	blocked := int64(time.Since(start))
	timer.blocked.Add(blocked)
	e.blocked.Add(blocked)
	if call := e.handling(ctx); call != nil && call.timing != nil {
		call.timing.restart()
	}
	return d, err
}

func (o *Output) tryClaim(ctx context.Context) (Draft, bool) {
	for {
		ring := o.ring()
		if claim, ok := ring.TryClaim(); ok {
			return o.draft(ctx, ring, claim), true
		}
		if !ring.replaced() {
			return Draft{}, false
		}
		if err := o.moveOn(ring); err != nil {
			o.env.stage.report(o.env.background, err)
			return Draft{}, false
		}
	}
}

func (o *Output) awaitSlot(ctx context.Context) (Draft, error) {
	for {
		ring := o.ring()
		claim, err := o.claimWatched(ctx, ring)
		if err == nil {
			return o.draft(ctx, ring, claim), nil
		}
		if ring.replaced() && errors.Is(err, ErrRingRetired) {
			err = o.moveOn(ring)
		}
		if err != nil {
			return Draft{}, err
		}
	}
}

// admitted reports whether a worker may claim now. A stage without workers always may.
func (o *Output) admitted() bool {
	pool := o.env.worker.pool
	return pool == nil || pool.admit(o.env, o.port) == nil
}

// ClaimInTime is Claim for a handler that should rather lose one result than fall behind its input, as a video decoder
// should. If the frame being handled has a [Freshness], it returns false when that frame has used a quarter of its limit,
// and half of the frames that are kept have been sent since. The caller should then drop its result as [Stale].
func (o *Output) ClaimInTime(ctx context.Context) (d Draft, ok bool, err error) {
	call := o.env.handling(ctx)
	if call == nil || call.frame.header == nil || call.frame.header.freshness == nil || o.env.stage.keepAll.Load() || o.port.pacer.Rate() > 0 {
		d, err = o.Claim(ctx)
		return d, err == nil, err
	}
	h := call.frame.header
	for {
		if d, ok = o.TryClaim(); ok {
			d.Inherit(call.frame)
			return d, true, nil
		}
		left := h.freshness.Limit/4 - time.Duration(tracing.Now()-h.origin.Sent)
		if left <= 0 {
			if 2*h.source.sentSince() >= uint64(h.freshness.Keep) {
				return Draft{}, false, ctx.Err()
			}
			left = max(h.freshness.Limit/8, time.Millisecond)
		}
		limited, cancel := context.WithTimeout(ctx, left)
		d, err = o.Claim(limited)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
			return d, err == nil, err
		}
	}
}

// TryClaim returns a free slot, if there is one now. A live source that gets none should count the
// frame as [SourceOverrun]. The draft inherits nothing, and [Node.Pace] does not delay it.
func (o *Output) TryClaim() (Draft, bool) {
	if o.passthrough || o.closed.Load() || !o.admitted() {
		return Draft{}, false
	}
	return o.tryClaim(context.Background())
}

// draft gives a slot a fresh header, which inherits from the frame being handled if ctx is the handler's.
func (o *Output) draft(ctx context.Context, ring *outputRing, claim gpuring.Claim) Draft {
	h, s := &ring.headers[claim.Slot()], o.env.stage
	if s.source == nil {
		if call := o.env.handling(ctx); call != nil && call.frame.header != nil {
			h.trace = nil // the slot's last frame has released it
			h.inheritFrame(call.frame, &o.binding.Load().Format)
			return Draft{claim, o, h}
		}
	}
	h.inheritable = inheritable{}
	h.side.reset()
	if s.source != nil {
		if h.weight = uint8(s.timer.sample(h.dice.roll())); h.weight > 0 {
			s.timeDraft(h)
		}
	}
	return Draft{claim, o, h}
}
