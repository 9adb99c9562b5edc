package pipeline

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
)

var errOutputClosed = errors.New("the output is closed: its stage has ended, or has made a new one")

// OutputConfig describes the frames that a stage is going to send, and the ring that holds them.
type OutputConfig struct {
	Format Format
	// Memory is where the ring is allocated.
	Memory gpu.Memory
	// Slots is the ring's depth. The default suits the frame size: see [gpuring.NewLayout].
	Slots int
	// Ring, if set, is used in place of Memory and Slots: see [gpuring.Wrap]. The pipeline closes it,
	// also if NewOutput fails.
	Ring *gpuring.Ring
	// SideDataSize makes room for later formats whose [Format.SideDataSize] is larger: see [Output.SetFormat].
	SideDataSize int
	// Live says that the frames come from something that cannot wait, such as a sensor. A
	// processor's output is live if one of its inputs is.
	Live bool
	// Recorded says that the capture times come from a recording, so that latency is not measured from them: see
	// [Frame.Ingested].
	Recorded bool
	// OnTake, if set, is called with each frame just before the next stage handles it, on that stage's goroutine. If
	// the output feeds several stages, that is the first of them. It must not block.
	OnTake func(Frame)
}

// An Input describes the frames that come to a stage.
type Input struct {
	From   string // the stage that sends them
	Format Format
	Memory gpu.Memory
	// Buffer holds all the slots, so that a stage can register the memory once. It is valid while the stage is open,
	// and the stage must not free it. It stays the same when a format change keeps the ring.
	Buffer *gpu.Buffer
	Slots  int
	// SlotSize is the largest frame that the ring could hold, in any format.
	SlotSize int
	// SideDataSize is the largest [Format.SideDataSize] of any format that the ring can be used for.
	SideDataSize int
	Live         bool

	port *port
}

// Mismatch returns the error for a stage that cannot take this input. It says what the stage needs.
func (in Input) Mismatch(need string) error {
	return fmt.Errorf("needs %s, but %s sends %s in %s memory", need, in.From, in.Format, in.Memory)
}

// Retain keeps Buffer allocated after the stage has closed, until release is called from any
// goroutine. Call it while the stage is open.
func (in Input) Retain() (release func()) {
	if in.port != nil {
		in.port.users.Add(1)
	}
	return sync.OnceFunc(in.port.release)
}

// A port is an output in one format, as the next stages see it. It lasts until they have all closed, so that the
// memory outlives any registration of it.
type port struct {
	Input
	onTake func(Frame)
	users  atomic.Int32
	close  func()
	// hostTimed says that capture times are readings of this host's clock, taken during this run.
	hostTimed bool
}

func (p *port) release() {
	if p != nil && p.users.Add(-1) == 0 {
		p.close()
	}
}

// An Output is where a stage sends its frames. It is safe for concurrent use while the stage is open.
type Output struct {
	env      *Env
	ring     *outputRing // nil for a passthrough
	recorded bool
	port     atomic.Pointer[port]
	closed   atomic.Bool
	changing sync.Mutex // held to replace or release the port

	neverWaits    bool        // see Node.Live
	discontinuity atomic.Bool // a dropped frame had the Discontinuity flag, so the next one gets it

	flushing sync.Mutex
	flush    *signal
}

// NewOutput creates the stage's output, and returns once the stages after it are open. Calling it again changes the
// format: those stages finish the frames that they have, close, and reopen. Every draft of the old output must have
// been sent or discarded.
//
// The stage's previous ring is reused if Memory and Slots are the same and the format fits its slots, even after a
// processor has reopened. Retained frames of the old format then stay valid, and still occupy their slots.
func (e *Env) NewOutput(c OutputConfig) (*Output, error) {
	format, err := c.Format.withMetadataOf(e.inputs).Complete()
	neverWaits := e.stage.live && !c.Live
	if err != nil {
		err = fmt.Errorf("bad format: %w", err)
	} else if neverWaits && c.Ring != nil {
		err = errors.New("it brings its own ring, so it cannot be made live: leave out Node.Live")
	}
	if err != nil {
		if c.Ring != nil {
			c.Ring.Close()
		}
		return nil, err
	}
	ring, err := e.stage.ringFor(c, format)
	if err != nil {
		return nil, err
	}
	in := Input{Format: format, Memory: ring.Buffer().Memory(), Buffer: ring.Buffer(), Slots: ring.Layout().Slots, SlotSize: ring.Layout().SlotSize, SideDataSize: ring.sideDataSize, Live: c.Live || neverWaits}
	for _, from := range e.inputs {
		in.Live = in.Live || from.Live
	}
	return e.open(&Output{ring: ring, recorded: c.Recorded, neverWaits: neverWaits}, &port{Input: in, onTake: c.OnTake, close: ring.release})
}

// Passthrough is NewOutput for a processor that sends on the frames of one of its inputs, untouched,
// with [Output.Forward].
func (e *Env) Passthrough(in Input) (*Output, error) {
	if in.port == nil {
		return nil, errors.New("a passthrough needs one of the stage's own Inputs")
	}
	in.port.users.Add(1)
	e.stage.keep(nil)
	return e.open(&Output{}, &port{Input: in, close: in.port.release})
}

func (e *Env) open(o *Output, p *port) (*Output, error) {
	if e.stage.sink != nil {
		p.close()
		return nil, errors.New("a sink has no output: add the stage with Then")
	}
	o.env = e
	o.setPort(p)
	e.output.Swap(o).retire()
	opened := newSignal()
	e.stage.broadcast(&control{kind: controlOpen, port: p, signal: opened})
	if err := <-opened.done; err != nil {
		return nil, err
	}
	return o, nil
}

// setPort gives the port one user for the output, and one for each of the next stages.
func (o *Output) setPort(p *port) {
	s := o.env.stage
	p.From, p.port, p.hostTimed = s.name, p, p.Format.Clock == Realtime && !o.recorded
	p.users.Store(int32(1 + len(s.next)))
	s.noteOutput(o, p.Input)
	if s.paceByFormat {
		s.followRate(p.Format)
	}
	o.port.Swap(p).release()
}

// SetFormat changes the format of the frames sent from now on. It keeps the ring, so the format must fit the slots,
// and open drafts stay valid. It does not wait: each later stage reopens when the change reaches it, and fails the
// pipeline if it cannot. Do not call it during a Send, whose frame could then have either format.
func (o *Output) SetFormat(f Format) error {
	if o.ring == nil {
		return errors.New("a passthrough has the format of its input: use NewOutput to send another")
	}
	f, err := f.withMetadataOf(o.env.inputs).Complete()
	if err != nil {
		return fmt.Errorf("bad format: %w", err)
	}
	if err := o.ring.checkFit(f); err != nil {
		return err
	}
	o.changing.Lock()
	defer o.changing.Unlock()
	if o.closed.Load() {
		return errOutputClosed
	}
	old := o.port.Load()
	p := &port{Input: old.Input, onTake: old.onTake, close: o.ring.retain().release}
	p.Format = f
	o.setPort(p)
	o.env.stage.broadcast(&control{kind: controlOpen, port: p})
	return nil
}

func (o *Output) retire() {
	if o == nil {
		return
	}
	o.changing.Lock()
	defer o.changing.Unlock()
	o.closed.Store(true)
	o.port.Load().release()
}

// Format returns the output's format, with its defaults filled in.
func (o *Output) Format() Format { return o.port.Load().Format }

// Slots returns the depth of the output's ring.
func (o *Output) Slots() int { return o.port.Load().Slots }

// Claim waits for a free slot. Send or discard the draft, or the slot and its ring are never freed.
// Given a handler's context, the draft inherits from the frame being handled: see [Draft.Inherit].
func (o *Output) Claim(ctx context.Context) (Draft, error) {
	if o.ring == nil {
		return Draft{}, errors.New("a passthrough has no slots to claim: use Forward")
	}
	if err := ctx.Err(); err != nil {
		return Draft{}, err
	}
	if o.closed.Load() { // its ring may live on, in the next output
		return Draft{}, errOutputClosed
	}
	due, err := o.env.stage.pacer.Wait(ctx)
	if err != nil {
		return Draft{}, err
	}
	d, err := o.claim(ctx)
	if err != nil {
		return Draft{}, err
	}
	if !due.IsZero() {
		d.SetCaptured(due)
		d.header().ingested = due.UnixNano() // kept even if the source then sets a recording's capture time
	}
	if o.env.stage.source == nil {
		if hc, ok := ctx.Value(handlerKey{}).(*handlerContext); ok && hc.env == o.env && hc.frame.header != nil {
			d.Inherit(hc.frame)
		}
	}
	return d, nil
}

// TryClaim returns a free slot, if there is one now. A live source that gets none should count the
// frame as [SourceOverrun]. The draft inherits nothing, and [Node.Pace] does not delay it.
func (o *Output) TryClaim() (Draft, bool) {
	if o.ring == nil || o.closed.Load() {
		return Draft{}, false
	}
	claim, ok := o.ring.TryClaim()
	if !ok {
		return Draft{}, false
	}
	return o.draft(o.ring, claim), true
}

func (o *Output) draft(ring *outputRing, claim gpuring.Claim) Draft {
	d := Draft{claim, o, ring}
	h := d.header()
	h.stream, h.epoch, h.flags, h.set, h.source, h.linked = "", 0, 0, 0, sourceFrame{}, h.linked[:0]
	h.side.reset()
	o.env.stage.noteClaim(h)
	return d
}

// Forward sends on a frame of the input that this output passes through. The caller's own handle is
// unaffected.
func (o *Output) Forward(f Frame) error {
	if o.closed.Load() {
		return errOutputClosed
	}
	if o.ring != nil || f.Data().Buffer() != o.port.Load().Buffer {
		return errors.New("only an output from Env.Passthrough can forward, and only the frames of that input")
	}
	if _, err := o.env.stage.pacer.Wait(o.env.background); err != nil {
		return err
	}
	o.env.stage.emit(f.Retain())
	return nil
}

// Flush waits until the handlers of all later stages have returned for the frames sent so far. It does not wait for a
// join that has not opened yet, which queues its frames until it opens.
func (o *Output) Flush(ctx context.Context) error {
	o.flushing.Lock()
	defer o.flushing.Unlock()
	if o.flush == nil {
		o.flush = newSignal()
		o.flush.control = control{kind: controlFlush, signal: o.flush}
	}
	o.env.stage.broadcast(&o.flush.control)
	select {
	case <-o.flush.done:
		return nil
	case <-ctx.Done():
		o.flush = nil // the control message is still in use
		return ctx.Err()
	}
}
