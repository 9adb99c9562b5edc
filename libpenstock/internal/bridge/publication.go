package bridge

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/trace"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/config/stageopts"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// A Publication sends arrays as a stream. It is safe for concurrent use.
type Publication struct {
	end
	publisher *stages.Publisher
	layout    layout
	live      bool
	failure   atomic.Pointer[string] // nil until End or Close; empty for a clean end

	// Produce sets env and stopping, and only then releases sendLock for the first time.
	env      *pipeline.Env
	stopping context.Context
	sendLock chan struct{} // a lock that can time out: it holds a token while nobody is sending
	requests chan *outputRequest

	// These are guarded by sendLock.
	current *outputRequest
	packer  *packer
	next    uint64 // the next sequence number; a dropped frame uses one too

	mu       sync.Mutex
	ready    readyFD
	watching bool // a goroutine is going to make ready readable
}

// An outputRequest asks Produce to create an output. That waits for consumers and has no timeout, so it may outlast
// the call of Send that asked for it.
type outputRequest struct {
	config pipeline.OutputConfig
	done   chan struct{}
	output *pipeline.Output // nil if it failed
}

// A Header is what travels with an array.
type Header struct {
	Epoch    uint64 // 0 selects the publication's own
	Sequence uint64
	Numbered bool // if false, Sequence is ignored, and the frame gets the next number
	// A zero Time selects the default: see [pipeline.Draft].
	Captured, Ingested time.Time
	Clock              pipeline.Clock // that of Captured, unless the publication has the clock option
	IngestedNow        bool           // use the time at which the array has been copied, after any wait for a slot
	Flags              pipeline.Flags
	Metadata           []byte // up to pipeline.MaxMetadata
	Entries            []Entry
	Trace              trace.SpanContext
}

// An Entry is one of a frame's named metadata entries.
type Entry struct {
	Name  string
	Value []byte
}

// liveOption is only for C and Python.
var liveOption = &config.Option{Name: "live", Switch: true}

var publishOptions = slices.Concat(sharedOptions, config.ProducerOptions, formatOptions, []*config.Option{liveOption})

// Publish connects to NATS. The stream is announced when the first array is sent, as that gives the format.
func Publish(stream string, options []string, getenv func(string) string) (*Publication, error) {
	p := &Publication{sendLock: make(chan struct{}, 1), requests: make(chan *outputRequest, 1)}
	err := p.parse(stream, options, publishOptions)
	if err == nil {
		p.layout, err = newLayout(p.values)
	}
	if err != nil {
		return nil, err
	}
	p.live = config.Get[bool](p.values, liveOption)
	return p, p.open("producer", getenv, func() error { return nil }, func(conn *nats.Conn) {
		p.publisher = stages.Publish(conn, stream, stageopts.Publish(p.values)...)
		p.graph.From(p).Named("caller").To(p.publisher)
	})
}

// Produce implements [pipeline.Source]. It only creates outputs: Send fills their slots, on the caller's thread.
func (p *Publication) Produce(ctx context.Context, env *pipeline.Env) (err error) {
	stopping, stop := context.WithCancel(ctx)
	p.env, p.stopping = env, stopping
	p.sendLock <- struct{}{}
	for err == nil && ctx.Err() == nil {
		select {
		case o := <-p.requests:
			o.output, err = env.NewOutput(o.config)
			close(o.done)
		case <-ctx.Done():
		}
	}
	stop()
	<-p.sendLock // and never release it
	p.packer.close()
	if reason := p.failure.Load(); err == nil && reason != nil && *reason != "" {
		err = callerFailure(*reason)
	}
	return err
}

// A callerFailure is the reason that the caller gave to End.
type callerFailure string

func (f callerFailure) Error() string { return string(f) }

// Send copies one array without a name, or any number of parts, into a slot, and sends that. Arrays on a GPU are read
// after the work so far on the CUDA stream. When Send returns, they are no longer in use. It may change the slice.
func (p *Publication) Send(arrays []Array, stream uintptr, h Header, timeout time.Duration) error {
	err := prepare(arrays)
	if err == nil {
		err = p.layout.check(arrays, h.Entries)
	}
	if err != nil {
		return err
	}
	ctx, cancel := withTimeout(timeout)
	defer cancel()
	if err = waitFor(ctx, p.sendLock, p.done); err == nil {
		err = p.send(ctx, arrays, stream, &h)
		p.sendLock <- struct{}{}
	}
	if errors.Is(err, ErrTimeout) {
		p.watch()
	}
	if !errors.Is(err, errEnding) {
		return err
	}
	if p.failure.Load() != nil {
		return config.Errorf("the stream has been ended")
	}
	if err = waitFor(ctx, p.done, nil); err != nil {
		p.watch()
		return err
	}
	return p.err
}

func (p *Publication) send(ctx context.Context, arrays []Array, stream uintptr, h *Header) error {
	if p.stopping.Err() != nil {
		return errEnding
	}
	out, err := p.outputFor(ctx, arrays, h)
	if err == nil && stream != NoStream {
		err = p.awaitWritten(arrays, stream)
	}
	if err != nil {
		return err
	}
	d, ok := out.TryClaim()
	if !ok && p.live {
		p.env.Drop(pipeline.SourceOverrun, 1)
		p.takeSequence(h)
		return nil
	}
	if !ok {
		if d, err = p.claim(ctx, out); err != nil {
			return err
		}
	}
	if err := p.fill(d, arrays); err != nil {
		d.Discard()
		return err
	}
	d.SetID(pipeline.ID{Epoch: h.Epoch, Sequence: p.takeSequence(h)})
	if !h.Captured.IsZero() {
		d.SetCaptured(h.Captured)
	}
	if h.IngestedNow {
		d.SetIngested(time.Now())
	} else if !h.Ingested.IsZero() {
		d.SetIngested(h.Ingested)
	}
	d.SetFlags(h.Flags)
	d.SetTrace(h.Trace)
	_ = d.SetMetadata(h.Metadata) // the caller has checked its length
	for _, e := range h.Entries {
		if len(e.Value) > 0 {
			_ = d.SetNamedMetadata(e.Name, e.Value) // the format was chosen to hold it
		}
	}
	if isWhole(arrays) {
		return d.Send(arrays[0].bytes)
	}
	var lengths [pipeline.MaxParts]int
	format := &p.current.config.Format
	for i := range format.Parts {
		lengths[i] = pipeline.Absent
	}
	for i := range arrays {
		lengths[format.PartIndex(arrays[i].Name)] = arrays[i].bytes
	}
	return d.SendParts(lengths[:len(format.Parts)]...)
}

// awaitWritten has no timeout: a second try would wait for later work too, and might never catch up.
func (p *Publication) awaitWritten(arrays []Array, stream uintptr) error {
	fences, err := fencesFor(arrays, stream)
	if len(fences) == 0 {
		return err
	}
	written := make(chan error, 1)
	afterAll(fences, stream, func(err error) { written <- err })
	select {
	case err = <-written:
		return err
	case <-p.stopping.Done():
		return errEnding
	}
}

// fill copies the arrays into the slot, and waits for that.
func (p *Publication) fill(d pipeline.Draft, arrays []Array) (err error) {
	memory := p.current.config.Memory
	onGPU := memory.OnDevice()
	if onGPU && (p.packer == nil || p.packer.stream.Device() != memory.Device()) {
		stream, err := memory.Device().NewStream()
		if err != nil {
			return err
		}
		p.packer.close()
		p.packer = &packer{stream: stream}
	}
	for i := 0; i < len(arrays) && err == nil; i++ {
		a, dst := &arrays[i], d.Data()
		if a.Name != "" {
			dst = d.Part(a.Name)
		}
		if dst = dst.Slice(0, a.bytes); !onGPU {
			a.packOnHost(dst.Bytes())
		} else if a.bytes > 0 {
			err = p.packer.pack(dst, a)
		}
	}
	if onGPU { // also after an error, as the earlier copies still read the caller's arrays
		err = cmp.Or(err, p.packer.stream.Sync(context.Background()))
	}
	return err
}

// takeSequence returns a frame's sequence number, and sets the default for the next frame.
func (p *Publication) takeSequence(h *Header) uint64 {
	if h.Numbered {
		p.next = h.Sequence
	}
	p.next++
	return p.next - 1
}

func (p *Publication) claim(ctx context.Context, out *pipeline.Output) (pipeline.Draft, error) {
	either, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.stopping, cancel)()
	d, err := out.Claim(either)
	switch {
	case err != nil && p.stopping.Err() != nil:
		err = errEnding
	case err != nil && ctx.Err() != nil:
		err = ErrTimeout
	}
	return d, err
}

// memoryFor returns the GPU that holds any of the arrays, or else the host. Empty arrays never move a ring, and a ring
// of parts stays on its GPU, because the parts that were there may only be absent.
func (p *Publication) memoryFor(arrays []Array) (gpu.Memory, error) {
	index, ofEmpty, empty := -1, -1, true
	for i := range arrays {
		a := &arrays[i]
		empty = empty && a.bytes == 0
		switch {
		case a.GPU < 0:
		case a.bytes == 0:
			ofEmpty = a.GPU
		case index >= 0 && a.GPU != index:
			return gpu.Host, config.Errorf("the parts are on GPUs %d and %d: move them to one", index, a.GPU)
		default:
			index = a.GPU
		}
	}
	switch o := p.current; {
	case index >= 0:
	case o == nil:
		index = ofEmpty
	case empty || !isWhole(arrays) && len(o.config.Format.Parts) > 0:
		return o.config.Memory, nil
	}
	if index < 0 {
		return gpu.Host, nil
	}
	f, err := fenceAt(index)
	if err != nil {
		return gpu.Host, err
	}
	return f.device.Memory(), nil
}

// outputFor returns an output that the frame fits. It creates one if the current output will not do.
func (p *Publication) outputFor(ctx context.Context, arrays []Array, h *Header) (*pipeline.Output, error) {
	memory, err := p.memoryFor(arrays)
	if err != nil {
		return nil, err
	}
	var old pipeline.Format
	if o := p.current; o != nil {
		if o.config.Memory == memory && p.layout.fits(&o.config.Format, arrays, h) {
			return p.awaitOutput(ctx)
		}
		old = o.config.Format
	}
	next, err := p.layout.next(old, arrays, h)
	if err == nil && p.current != nil {
		_, err = p.awaitOutput(ctx)
	}
	if err != nil {
		return nil, err
	}
	slots := config.Get[int](p.values, config.Slots)
	p.current = &outputRequest{config: pipeline.OutputConfig{Format: next, Memory: memory, Slots: slots, Live: p.live}, done: make(chan struct{})}
	p.requests <- p.current
	return p.awaitOutput(ctx)
}

// awaitOutput waits until Produce has created the current output.
func (p *Publication) awaitOutput(ctx context.Context) (*pipeline.Output, error) {
	if err := waitFor(ctx, p.current.done, p.stopping.Done()); err != nil {
		return nil, err
	}
	if p.current.output == nil || p.stopping.Err() != nil {
		return nil, errEnding
	}
	return p.current.output, nil
}

// PollFD returns a new descriptor. After Send has timed out, it becomes readable when another try may get further. The
// caller must close it.
func (p *Publication) PollFD() (int, error) {
	p.mu.Lock()
	first := !p.ready.open
	fd, err := p.ready.dup()
	p.mu.Unlock()
	if first {
		p.watch()
	}
	return fd, err
}

// watch makes the descriptor unreadable until what a Send waits for has happened.
func (p *Publication) watch() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.ready.open || p.watching {
		return
	}
	p.watching = true
	p.ready.set(false)
	go func() {
		err := waitFor(context.Background(), p.sendLock, p.done)
		if err == nil {
			err = p.awaitSlot()
			p.sendLock <- struct{}{}
		}
		if err != nil && p.failure.Load() == nil { // Send is going to return the pipeline's error
			<-p.done
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		p.watching = false
		p.ready.set(true)
	}()
}

// awaitSlot waits until a frame of the current format could be sent at once.
func (p *Publication) awaitSlot() error {
	if p.current == nil {
		return p.stopping.Err()
	}
	out, err := p.awaitOutput(context.Background())
	if err != nil || p.live {
		return err
	}
	d, err := out.Claim(p.stopping)
	if err == nil {
		d.Discard()
	}
	return err
}

// End ends the stream, as a failure if there is a reason, and waits until the consumers have received
// every frame. Only the first call's reason counts.
func (p *Publication) End(reason string, timeout time.Duration) error {
	p.failure.CompareAndSwap(nil, &reason)
	p.settle(nil, nil)
	p.graph.Drain()
	err := p.await(timeout)
	if _, own := errors.AsType[callerFailure](err); own {
		return nil
	}
	return err
}

// Close stops at once. Unless End has finished, the consumers find that their producer was lost.
func (p *Publication) Close() {
	p.failure.CompareAndSwap(nil, new(string))
	p.settle(nil, nil)
	p.cancel()
	<-p.done
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ready.close()
}

// Report returns a [stages.ProducerReport].
func (p *Publication) Report() any {
	if !p.isRunning() {
		return stages.Publish(nil, p.stream).Report()
	}
	return p.publisher.Report()
}
